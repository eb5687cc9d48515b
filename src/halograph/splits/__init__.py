"""Which nodes and edges train, validate and test, and what links are scored against."""
