"""`halograph import` against its targets: `python -m benchmarks.importing WORK EXPERIMENT`."""

import argparse
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import halograph as hg
from benchmarks.graphs import RECIPES, generate
from benchmarks.inputs import ensure_form
from halograph.partition.borders import readers
from halograph.partition.plan import Pattern
from halograph.partition.runs import even_runs

# A child starts with its parent's peak memory, so it reports its own.
_IMPORT = """
import atexit, re
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status())[1]))
from halograph.cli.main import main
main()
"""


def run_import(*arguments: object, fails: bool = False) -> tuple[float, float]:
    """Seconds from command to exit, and the peak resident MiB."""
    command = [sys.executable, "-c", _IMPORT, "import", *map(str, arguments), "--overwrite"]
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE)
    seconds = time.perf_counter() - start
    if bool(done.returncode) != fails:
        sys.exit(f"The import ended with {done.returncode}.")
    return seconds, int(done.stdout.split()[-1]) / 1024


def as_csv(work: Path, name: str) -> list[object]:
    """The arguments that import a generated graph from CSV."""
    if not (work / name).exists():
        large = RECIPES["large"]
        tenth = replace(large, nodes=large.nodes // 10, pairs=large.pairs // 10)
        generate(RECIPES.get(name, tenth), work / name)
    folder, out = ensure_form(work / name, "csv")[0], work / f"{name}.imported"
    return [folder / "edges.csv", "--nodes", folder / "nodes.csv", "--label", "label", "--out", out]


def streamed(work: Path, rounds: int) -> None:
    """`large` and a tenth of it, from CSV within 2G, and the halo beside that of `large.store`."""
    arguments = [[*as_csv(work, name), "--memory", "2G"] for name in ("tenth", "large")]
    results = np.array([[run_import(*each) for each in arguments] for _ in range(rounds)])
    seconds, peaks = np.median(results[..., 0], 0), results[..., 1].max(0)
    print(f"{seconds[0]:.1f} s and {seconds[1]:.1f} s: {seconds[1] / seconds[0]:.1f}; MiB: {peaks}")
    if not (work / "large.store").exists():
        run_import(work / "large", "--out", work / "large.store")
    for name in ("large.imported", "large.store"):
        store = hg.open(work / name)._store
        graph = Pattern(store.indptr, store.source)
        halos = {n: int(readers(graph, even_runs(store.indptr, n), n).sum()) for n in (2, 8, 32)}
        print(f"Halo rows by workers, cut by {store.origin['partitioner']}: {halos}")


def refusals(work: Path, _: int) -> None:
    header, line = work / "huge.mtx", work / "line.csv"
    header.write_text(
        f"%%MatrixMarket matrix coordinate pattern general\n{10**12} {10**12} 1\n1 2\n"
    )
    with line.open("wb") as file:
        file.writelines(b"1," * 2**19 for _ in range(1024))
    for path in (header, line):
        seconds, peak = run_import(path, "--out", work / "refused", fails=True)
        print(f"{path.name}: {seconds:.1f} s, {peak:.0f} MiB")
        path.unlink()


def main() -> None:
    experiments = {each.__name__: each for each in (streamed, refusals)}
    parser = argparse.ArgumentParser("python -m benchmarks.importing", description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for graphs, which take up to 15 GB")
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    experiments[args.experiment](args.work, args.rounds)


if __name__ == "__main__":
    main()
