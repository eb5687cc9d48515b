"""Compile every Triton kernel as its real launcher would. Needs no GPU, and runs nothing.

    python tests/gpu/compile_kernels.py 90 float32:47 bfloat16:48

takes an architecture and any types and widths, and prints a line of JSON for each launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from halograph.kernels import csr, registry
from halograph.kernels.check import Sample, outcome
from halograph.kernels.ops import attention, maximum, product

sys.path.insert(0, str(Path(__file__).parent.parent))
from kernels.operations import CASES

SLOW = ("attention", "merge", "update")  # To compile, and with no special case for one column.


class AbsentCard:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


@cache
def describe(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    ptx = compiled.asm["ptx"]
    loads = re.findall(r"ld\.global(?:\.v(\d))?\.b(\d+)", ptx)
    return {
        "architecture": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "widest_load": max(int(count or 1) * int(bits) // 8 for count, bits in loads),
        "atomics": "atom." in ptx,
    }


def compile_only(self, *args, grid, warmup, _run=JITFunction.run, **kwargs):
    compiled = _run(self, *args, grid=grid, warmup=True, **kwargs)
    name = f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}"
    rows = "ROWS" in self.arg_names  # It takes blocks of rows, and not single ids.
    launch = {"case": case, "kernel": name, "grid": grid, "rows": rows}
    print(json.dumps(launch | describe(compiled)))


def launch_all(dtype, width):
    sample = Sample(torch.device("cpu"), dtype, width)
    for operation, flags in CASES:
        if width > 1 or operation.name not in SLOW:
            outcome(operation, operation.make_example(sample, *flags))
    # No example has float16, or carries a maximum on.
    x = sample.rows().half() if dtype == torch.bfloat16 else sample.rows()
    product.product(sample.matrix, x, product.Terms())
    if width > 1:
        start = x.to(csr.sum_dtype(dtype))
        maximum.scan(maximum.MAXIMUM, sample.matrix, sample.rows(), None, into=start)


triton.runtime.driver.set_active(AbsentCard())
JITFunction.run = compile_only
find_form = registry.find_form
registry.find_form = attention.find_form = lambda name, _: find_form(name, torch.device("cuda"))
csr.HUB_ENTRIES = csr.GPU_HUB_ENTRIES

for case in sys.argv[2:]:
    dtype, width = case.split(":")
    launch_all(getattr(torch, dtype), int(width))
