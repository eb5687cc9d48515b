"""The operations, each with its formula, its plain reference and its gradient."""
