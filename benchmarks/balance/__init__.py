"""How evenly Halograph spreads work, how little it sends, and how much of that it hides."""
