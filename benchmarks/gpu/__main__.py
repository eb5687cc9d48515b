"""Run the demo, the tests, Cora and the benchmarks on a GPU. Needs no installation."""

import argparse
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks import card
from benchmarks.process import ROOT, BenchmarkError
from benchmarks.suites import GPU_SUITES, names, narrow

STAGES = ("demo", "tests", "cora", "product", "epoch")  # The most valuable first.
SUITES = {name: GPU_SUITES[name] for name in ("product", "epoch")}
NEEDS = (
    *("cloudpickle", "filelock", "numba", "numpy", "pyarrow", "rich", "safetensors", "scipy"),
    *("torch", "torch_geometric", "typer"),
    *("hypothesis", "pandas", "psutil", "pytest", "pytest_timeout", "sklearn", "xdist"),
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add, work = parser.add_argument, ROOT / "benchmarks" / "work"
    add("--stages", type=_names, default=",".join(STAGES), help="default: %(default)s")
    add("--data", type=Path, metavar="DIR", help="has cora/edges.csv and cora/nodes.parquet")
    add("--out", type=Path, metavar="DIR", help="for results and logs (default: gpu under --work)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal")
    add("--graphs", type=_names, default="small,medium,dense", help="default: %(default)s")
    add("--only", type=_names, default=[], help="rows and contenders, as in 64,gcn,built-in")
    add("--tests", type=Path, default=ROOT / "tests", metavar="PATH", help="what pytest collects")
    add("--seconds", type=float, default=540, help="the deadline (default: %(default)s)")
    add("--timeout", type=int, default=150, help="seconds until a hang (default: %(default)s)")
    add("--seeds", type=int, default=5, help="runs on Cora (default: %(default)s)")
    add("--rounds", type=int, default=5, help="timed turns each (default: %(default)s)")
    add("--work", type=Path, default=work, help="where graphs are kept")
    args = parser.parse_args()

    if min(args.rounds, args.seeds, args.timeout) < 1:
        parser.error("--rounds, --seeds and --timeout must be at least 1")
    if not 0 < args.seconds < 1e6:
        parser.error("--seconds must be between 0 and a million")
    for option, known in (("stages", STAGES), ("only", names(list(SUITES.values())))):
        for name in getattr(args, option):
            if name not in known:
                parser.error(f"--{option}: {name!r} is not one of {', '.join(known)}")
    args.stages = [stage for stage in STAGES if stage in args.stages]
    # The stages start in another folder.
    args.work, args.tests = args.work.resolve(), args.tests.resolve()
    args.out = (args.out or args.work / "gpu").resolve()
    args.data = args.data and args.data.resolve()
    return args


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(text.split(",")))


def check_needs(args: argparse.Namespace) -> dict:
    """Describe the card, or exit with what is lacking."""
    if sys.platform != "linux":
        sys.exit("The benchmarks need Linux.")
    if missing := [name for name in NEEDS if not find_spec(name)]:
        sys.exit(f"This Python cannot import {', '.join(missing)}. Run pip install '.[test]'.")
    from benchmarks.graphs import RECIPES  # It needs NumPy.

    for graph in args.graphs:
        if graph not in RECIPES and not (args.work / graph).is_dir():
            sys.exit(f"Graph {graph!r} is not under --work, nor one of {', '.join(RECIPES)}.")
    try:
        about = card.describe(args.device)
    except BenchmarkError as error:
        sys.exit(str(error))
    if args.device == "cuda" and not find_spec("triton"):
        sys.exit("This Python cannot import triton. Run pip install triton.")
    return about


def main() -> None:
    start, args = time.monotonic(), parse()
    paths = [str(ROOT / "src"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    about = check_needs(args)
    from benchmarks.gpu.run import Run

    only = set(args.only)
    suites = {name: narrow(SUITES[name], only) for name in args.stages if name in SUITES}
    sys.exit(0 if Run(args, suites, about, start).run() else 1)


if __name__ == "__main__":
    main()
