"""`halograph embed`: vectors for the nodes of a knowledge graph, or from random walks."""
