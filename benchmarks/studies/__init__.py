"""Rows that are no race. Each function takes the folders of its inputs, the rules, the number of
rounds and its case's setup, and yields the lines of a table."""
