"""Race Halograph against its peers, print Markdown tables, and write JSON and a chart."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import card, chart, markdown
from benchmarks.graphs import RECIPES, adopt
from benchmarks.lineup import Lineup
from benchmarks.process import BenchmarkError
from benchmarks.record import Record
from benchmarks.rules import GPU_TURN_SECONDS, Rules
from benchmarks.suites import GPU_SUITES, SUITES, WHOLE_TABLE, names, narrow

CATALOGUES = {"cpu": SUITES, "cuda": GPU_SUITES}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"of {', '.join(SUITES)}; default: the whole table")
    add("--device", choices=CATALOGUES, default="cpu", help="default: %(default)s")
    add("--graphs", type=_names, help="default: each suite's own")
    add("--data", type=Path, help="a folder that has cnr-2000/edges.txt.gz")
    add("--dgl-python", type=_program, metavar="PATH", help="an interpreter that has DGL")
    add("--rounds", type=int, default=7, help="timed turns each (default: %(default)s)")
    add("--warmup", type=int, default=2, help="turns each before those (default: %(default)s)")
    add("--only", type=_names, default=[], help="rows and contenders, as in gcn,built-in,dgl")
    add("--timeout", type=int, default=1800, help="seconds for one step (default: %(default)s)")
    add("--work", type=Path, default=Path(__file__).parent / "work", help="where graphs are kept")
    add("--out", type=Path, metavar="FILE.json", help="default: results.json under --work")
    args = parser.parse_args()

    if args.rounds < 1 or args.warmup < 0:
        parser.error("--rounds must be at least 1, and --warmup at least 0")
    catalogue = CATALOGUES[args.device]
    args.suites = args.suites or [name for name in WHOLE_TABLE if name in catalogue]
    for name in args.suites:
        if name not in catalogue:
            parser.error(f"suite {name!r} is not one of {', '.join(catalogue)}")
    suites = [catalogue[name] for name in args.suites]
    for graph in args.graphs or {graph for suite in suites for graph in suite.graphs}:
        if graph in RECIPES or (args.work / graph / "edge_index.npy").is_file():
            continue
        if not (args.data and (edge_list := args.data / graph / "edges.txt.gz").is_file()):
            parser.error(
                f"graph {graph!r} is not under --work or --data, nor one of {', '.join(RECIPES)}. "
                "Pass --data, or name other --graphs."
            )
        try:
            adopt(edge_list, args.work / graph)
        except (OSError, ValueError, EOFError) as error:
            parser.error(f"{edge_list} is no gzipped list of pairs of numbers: {error}")
    known = names(suites)
    for name in args.only:
        if name not in known:
            parser.error(f"--only: {name!r} is not one of {', '.join(known)}")
    args.work = args.work.resolve()
    args.out = args.out or args.work / "results.json"
    if args.out.suffix != ".json":
        parser.error("--out must end in .json. The chart is written beside it.")
    return args


def _names(text: str) -> list[str]:
    return text.split(",")


def _program(text: str) -> str:
    # Contenders start in another folder. Resolving links would leave a virtual environment.
    return str(Path(text).absolute()) if os.sep in text else text


def main() -> None:
    args = parse()
    # Huge pages for torch's tensors make DGL markedly faster, so every contender gets them.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    on_gpu = args.device == "cuda"
    rules = Rules(
        args.rounds,
        args.warmup,
        args.timeout,
        pythons={"dgl": args.dgl_python},
        device=args.device,
        turn_seconds=GPU_TURN_SECONDS if on_gpu else 0,
    )
    try:
        record = Record(args.out, rules, card.describe(args.device) if on_gpu else None)
    except BenchmarkError as error:
        sys.exit(str(error))
    try:
        for name in args.suites:
            suite = record.begin(name, narrow(CATALOGUES[args.device][name], set(args.only)))
            with Lineup(suite.contenders, rules) as lineup:
                for graph in (args.graphs or suite.graphs) if suite.contenders else []:
                    for row in record.measure(name, suite, lineup, args.work / graph):
                        print(markdown.progress(name, row), file=sys.stderr)
    finally:
        record.save()
        args.out.with_suffix(".svg").write_text(chart.render(record.data))
        print(markdown.render(record.data))
    sys.exit(0 if record.is_sound() else 1)


if __name__ == "__main__":
    main()
