"""Benchmarks of tables, knowledge graphs and walks."""
