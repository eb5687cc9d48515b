"""A worker's buffers, memory budget, threads, clocks and timeline."""
