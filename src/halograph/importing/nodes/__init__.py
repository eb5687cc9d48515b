"""From a node table to ids, features, labels and a split."""
