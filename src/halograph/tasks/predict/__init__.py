"""`halograph predict`: a finished run, applied to a graph or to given links."""
