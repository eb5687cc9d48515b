"""What a column holds, and how it becomes features, labels or a split."""
