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

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from halograph.kernels import choice, csr
from halograph.kernels.ops import attention, dots, dropout, maximum, product, relu, softmax, update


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
    print(json.dumps({"case": case, "kernel": name, "grid": grid} | describe(compiled)))


def launch_all(dtype, width):
    matrix = csr.sample_matrix(torch.device("cpu"))
    entries, nodes = len(matrix.columns), torch.arange(40)

    def ones(*shape):
        return torch.ones(shape, dtype=csr.sum_dtype(dtype))

    x = torch.ones(40, width, dtype=dtype, requires_grad=True)
    terms = [ones(size) for size in (entries, 40, 40, 40, width)]
    with torch.no_grad():
        product.product(matrix, x.half() if dtype == torch.bfloat16 else x, product.Terms())
        product.product(matrix, x, product.Terms(*terms), add_to=x.clone())
        dots.dots(matrix, x, x)
    values = terms[0].requires_grad_() if width > 1 else None
    out = dropout.dropout(maximum.maximum(matrix, x, values) + relu.relu(x), nodes, 5, 0.5)
    dropout.relu_dropout_(out, nodes, 2**62, 0.5).sum().backward()

    if width == 1:  # The rest is slow to compile, and has no special case for it.
        return
    for k, extras, ids in (
        (1, {"mix": (1, 4), "bias": (entries, 4)}, torch.arange(entries)),
        (width, {"features": (entries, 3), "projection": (3, 4 * width)}, None),
    ):
        shapes = {"query": (40, 4 * k), "key": (40, 4 * k), "value": (40, 4 * width), **extras}
        operands = {name: ones(*shape).requires_grad_() for name, shape in shapes.items()}
        options = attention.Options(4, ids=ids, p=0.5, additive="mix" in extras)
        attention.attention(matrix, attention.Operands(**operands), options).sum().backward()

    maximum.scan(maximum.MAXIMUM, matrix, x.detach(), None, into=ones(40, width))
    softmax.merge(matrix, ones(40, 4 * width), ones(40, 4), ones(40, 4 * width), ones(40, 4))

    for kind, widths in enumerate([[], [width], [1], [width, width]]):
        arrays = [ones(40, columns) for columns in (width, *widths)]
        update.update(arrays, nodes, ones(40, width), update.Rule(kind, 0.1))


triton.runtime.driver.set_active(AbsentCard())
JITFunction.run = compile_only
choice.on_numba = lambda device: False
choice.prefer_triton = lambda *args, **kwargs: True

for case in sys.argv[2:]:
    dtype, width = case.split(":")
    launch_all(getattr(torch, dtype), int(width))
