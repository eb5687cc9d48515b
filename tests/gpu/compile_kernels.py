"""Compile every Triton kernel for the architecture given, as its real launcher would, and print
each compiled variant's name and whether it has atomics. Needs no GPU, and runs nothing."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from halograph.kernels import attention, choice, csr, dots, dropout, maximum, product, relu, update

compiled = []


class AbsentCard:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(self, *args, warmup, _run=JITFunction.run, **kwargs):
    code = _run(self, *args, warmup=True, **kwargs).asm
    name = f"{self.fn.__module__.rpartition('.')[2]}.{self.fn.__name__}"
    compiled.append([name, len(code["cubin"]), "atom." in code["ptx"], code["ptx"]])


triton.runtime.driver.set_active(AbsentCard())
JITFunction.run = compile_only
choice.INTERPRETED = True
choice.prefer_triton = lambda *args, **kwargs: True

matrix = csr.sample_matrix(torch.device("cpu"))
for dtype, width in ((torch.float32, 32), (torch.float64, 1), (torch.bfloat16, 47)):
    x = torch.ones(40, width, dtype=dtype, requires_grad=True)
    sizes = (len(matrix.columns), 40, 40, 40, width)
    terms = [torch.ones(size, dtype=csr.sum_dtype(dtype)) for size in sizes]
    with torch.no_grad():
        product.product(matrix, x.half() if width == 47 else x, product.Terms())
        product.product(matrix, x, product.Terms(*terms), add_to=x.clone())
        dots.dots(matrix, x, x)
    values = terms[0].requires_grad_() if width > 1 else None
    out = maximum.maximum(matrix, x, values) + relu.relu(x)
    out = dropout.dropout(out, torch.arange(40), 5, 0.5)
    dropout.relu_dropout_(out, torch.arange(40), 2**62, 0.5).sum().backward()
entries = len(matrix.columns)
for k, extras, ids in (
    (1, {"mix": (1, 4), "bias": (entries, 4)}, torch.arange(entries)),
    (32, {"features": (entries, 3), "projection": (3, 128)}, None),
):
    shapes = {"query": (40, 4 * k), "key": (40, 4 * k), "value": (40, 128), **extras}
    operands = {name: torch.ones(shape, requires_grad=True) for name, shape in shapes.items()}
    options = attention.Options(4, ids=ids, p=0.5, additive=k == 1)
    attention.attention(matrix, attention.Operands(**operands), options).sum().backward()
for kind, widths in enumerate([[], [47], [1], [47, 47]]):
    arrays = [torch.ones(40, width) for width in (47, *widths)]
    update.update(arrays, torch.arange(40), torch.ones(40, 47), update.Rule(kind, 0.1))
print(json.dumps(compiled))
