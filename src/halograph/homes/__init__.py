"""Where rows that a GPU reads live: on the card, in pinned host memory, or in mapped files."""
