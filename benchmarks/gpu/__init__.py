"""One command that checks the whole GPU path, the most valuable things first."""
