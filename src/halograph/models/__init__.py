"""The built-in models, and the scores of pairs and triples."""
