"""From an edge table to batches of edges between the user's ids."""
