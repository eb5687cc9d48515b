"""Worker processes, and the collectives between them."""
