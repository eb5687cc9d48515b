"""DGL's first epoch."""

import sys

from benchmarks.contenders.dgl_peer import Dgl

graph, csr, device, model, layers, width, dropout = sys.argv[1:]
job = Dgl({"graph": graph, "csr": csr}, device, model, int(layers), int(width), float(dropout))
job.load()
print("epoch 1", float(job.step()), flush=True)
