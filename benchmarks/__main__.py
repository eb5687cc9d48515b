"""Race Halograph against its peers, print a Markdown table and write JSON."""

import argparse
import json
import os
import sys
from pathlib import Path

from benchmarks import machine, markdown
from benchmarks.graphs import RECIPES
from benchmarks.inputs import ensure_form, ensure_graph
from benchmarks.process import BenchmarkError, why_missing
from benchmarks.race import Rules, race
from benchmarks.ratios import compare, geometric_means
from benchmarks.suites import SUITES, Suite, narrow


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=SUITES)
    add("--graphs", type=_names, default="small,medium", help="default: %(default)s")
    add("--dgl-python", type=_program, metavar="PATH", help="an interpreter that has DGL")
    add("--rounds", type=int, default=7, help="timed steps each (default: %(default)s)")
    add("--warmup", type=int, default=2, help="steps each before those (default: %(default)s)")
    add("--only", type=_names, default=[], help="rows and contenders, as in gcn,built-in,dgl")
    add("--timeout", type=int, default=1800, help="seconds for one step (default: %(default)s)")
    add("--work", type=Path, default=Path(__file__).parent / "work", help="where graphs are kept")
    add("--out", type=Path, metavar="FILE.json", help="default: results.json under --work")
    args = parser.parse_args()

    if args.rounds < 1 or args.warmup < 0:
        parser.error("--rounds must be at least 1, and --warmup at least 0")
    for graph in args.graphs:
        if graph not in RECIPES and not (args.work / graph).is_dir():
            parser.error(f"graph {graph!r} is not under --work, nor one of {', '.join(RECIPES)}")
    known = [part.name for s in args.suites for part in (*SUITES[s].rows, *SUITES[s].contenders)]
    for name in args.only:
        if name not in known:
            parser.error(f"--only: {name!r} is not one of {', '.join(dict.fromkeys(known))}")
    args.work = args.work.resolve()
    args.out = args.out or args.work / "results.json"
    return args


def _names(text: str) -> list[str]:
    return text.split(",")


def _program(text: str) -> str:
    # Contenders start in another folder. Resolving links would leave a virtual environment.
    return str(Path(text).absolute()) if os.sep in text else text


def measure(name: str, args: argparse.Namespace, record: dict) -> None:
    """Add one suite to the record, row by row, so that a failure keeps the finished ones."""
    rules = Rules(args.rounds, args.warmup, args.timeout, pythons={"dgl": args.dgl_python})
    suite = narrow(SUITES[name], set(args.only))
    skipped = {
        contender.name: reason
        for contender in suite.contenders
        if contender.peer and (reason := why_missing(contender.peer, rules.pythons[contender.peer]))
    }
    suite = Suite(suite.rows, [c for c in suite.contenders if c.name not in skipped])
    entry = record["suites"][name] = {"rows": [], "geometric_means": [], "skipped": skipped}
    if not suite.contenders:
        return

    for graph in args.graphs:
        inputs = gather_inputs(suite, args.work / graph, record["graphs"])
        for row, results in race(suite, inputs, rules):
            ratios = compare(suite.contenders, results)
            about = {"graph": graph, "name": row.name, **row.setup, **row.case}
            entry["rows"].append({**about, "results": results, "ratios": ratios})
            entry["geometric_means"] = geometric_means(entry["rows"])
            medians = ", ".join(f"{who} {r['median']:.3g} s" for who, r in results.items())
            print(f"{name} {graph} {row.name}: {medians}", file=sys.stderr)


def gather_inputs(suite: Suite, graph: Path, descriptions: dict) -> dict[str, str]:
    """The folders of the graph and of each form that the suite needs, made if missing."""
    about = descriptions.setdefault(graph.name, {**ensure_graph(graph), "conversion_seconds": {}})
    inputs = {"graph": str(graph)}
    for contender in suite.contenders:
        for form in contender.forms:
            folder, about["conversion_seconds"][form] = ensure_form(graph, form)
            inputs[form] = str(folder)
    return inputs


def main() -> None:
    args = parse()
    # Huge pages for torch's tensors make DGL markedly faster, so every contender gets them.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    record = {
        "machine": machine.describe(),
        "rounds": args.rounds,
        "warmup": args.warmup,
        "graphs": {},
        "suites": {},
    }
    try:
        for name in args.suites:
            measure(name, args, record)
    except BenchmarkError as error:
        sys.exit(str(error))
    finally:
        args.out.write_text(json.dumps(record, indent=1) + "\n")
        print(markdown.render(record))


if __name__ == "__main__":
    main()
