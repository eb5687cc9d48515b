"""Run one experiment on balancing, and print a Markdown table."""

import argparse
import signal
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.balance import simulations
from benchmarks.balance.stores import ensure_store, require_features
from benchmarks.balance.workload import MODELS

# Each experiment's summary, default graph, and options with their defaults.
EXPERIMENTS = {
    "evenness": ("the busiest worker", "skewed", {"workers": 8, "epochs": 24, "rounds": 5}),
    "simulations": ("the policy on hidden costs", None, {"runs": 1000, "workers": 2}),
    "intruder": ("a core gets busy", "small", {"before": 8, "during": 20, "after": 20}),
    "overhead": ("the cost of profiling", "small", {"epochs": 100}),
    "cover": ("the rows sent", "small", {"workers": 8}),
    "overlap": (
        "transfers hidden on a slow link (needs root)",
        "medium",
        {"rounds": 9, "model": "sage"},
    ),
}
OPTIONS = {
    "workers": "one thread each",
    "runs": "each with its own seed",
    "epochs": "epochs with rebalancing",
    "rounds": "timed epochs of each kind, interleaved",
    "before": "epochs before the busy process",
    "during": "epochs beside it",
    "after": "epochs after it",
    "model": "max is sage with the maximum over neighbours, and attention has 4 heads",
}
CHOICES = {"model": ("gcn", "sage", "max", "gat", "gatv2")}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.balance", description=__doc__)
    experiments = parser.add_subparsers(dest="experiment", required=True)
    for name, (summary, graph, options) in EXPERIMENTS.items():
        add = experiments.add_parser(name, help=summary, description=summary).add_argument
        kinds = "a graph's name, a store or a SNAP edge list (default: %(default)s)"
        if graph is not None:
            add("graph", nargs="?", default=graph, help=kinds)
        if name == "evenness":
            add("--models", default=",".join(MODELS), help="default: %(default)s")
        add("--work", type=Path, default=Path(__file__).parents[1] / "work", help="holds graphs")
        for option, default in options.items():
            text = f"{OPTIONS[option]} (default: %(default)s)"
            accepted = {"choices": CHOICES[option]} if option in CHOICES else {"type": positive}
            add(f"--{option}", default=default, help=text, **accepted)
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    args = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that cleaning up runs.
    options = {name: getattr(args, name) for name in EXPERIMENTS[args.experiment][2]}
    if args.experiment == "simulations":
        print(simulations.run(**options))
        return
    store = ensure_store(args.graph, args.work)
    if args.experiment == "evenness":
        options["models"] = args.models.split(",")
    if args.experiment != "cover":
        require_features(store)
    if args.experiment in ("evenness", "cover"):
        options["work"] = args.work  # For the cached baselines.
    print(import_module(f"benchmarks.balance.{args.experiment}").run(store, **options))


if __name__ == "__main__":
    main()
