"""From numbered nodes and edges to files, within a budget of memory."""
