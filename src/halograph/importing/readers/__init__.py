"""Users' files, one module per format."""
