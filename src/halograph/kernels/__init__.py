"""Local arithmetic, which never communicates. `registry` says how its folders work together."""
