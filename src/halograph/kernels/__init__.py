"""Local arithmetic, one operation per file. Nothing here communicates."""
