"""A batch of rows, and the numbers, ids, lists, words and dates in its cells."""
