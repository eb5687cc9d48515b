"""A stand-in for NVIDIA GPUs, on which the GPU path runs unchanged on any machine.

It is a torch backend whose tensors lie in CPU memory. As a card does, it refuses to mix them with
host tensors. Triton's interpreter runs the kernels, and it answers for `torch.cuda` and for NCCL.

    streams     the order of work, and the faults of using memory out of order
    memory      device tensors, and their twins on the host
    operators   torch's operations, checked and counted
    kernels     Triton's launches, likewise
    recurrent   the fused cells of LSTMs and GRUs
    autocast    CUDA's rules for mixed precision
    pinned      host memory that a card can reach
    graphs      capturing work, and replaying it
    cuda        `torch.cuda`
    nccl        NCCL's collectives, carried by gloo

It shows nothing about speed, compiled code or the real libraries.
"""

import os
import sys
from pathlib import Path

NAME = "standin"
STARTUP = str(Path(__file__).parent / "startup")


def environment():
    """The variables that give a new Python process, and those that it starts, the stand-in."""
    paths = [STARTUP, str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def install():
    """For the rest of this process's life. It must come before Triton or PyG is imported."""
    if is_installed():
        return
    os.environ["TRITON_INTERPRET"] = "1"
    from standin import autocast, cuda, kernels, nccl, operators, pinned, recurrent

    for part in (cuda, pinned, operators, kernels, recurrent, autocast, nccl):
        part.install()


def is_installed():
    return "standin.operators" in sys.modules
