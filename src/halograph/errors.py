"""The error for everything that a user can put right."""


class HalographError(ValueError):
    """Says what is wrong, where, and how to fix it. The command line prints it as it is."""
