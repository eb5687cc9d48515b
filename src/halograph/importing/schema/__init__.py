"""From a schema, which names tables and their keys, to sets of nodes and edges."""
