"""Benchmarks of tables, knowledge graphs and walks."""

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages make torch, the peer, faster.
