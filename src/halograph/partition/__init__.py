"""Who owns what, and who sends what. NumPy in, NumPy out."""
