"""One command that checks the whole GPU path: the tests, and then the benchmarks."""
