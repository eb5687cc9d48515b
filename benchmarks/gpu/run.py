"""The stages. Each result goes to the files and to stdout as soon as it is known."""

import signal
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks import markdown
from benchmarks.gpu import checks, verdict
from benchmarks.gpu.background import background
from benchmarks.lineup import Lineup
from benchmarks.record import Record, write_whole
from benchmarks.rules import GPU_TURN_SECONDS, Rules
from benchmarks.suites import Suite

MAKE_GRAPH = "import sys, benchmarks.inputs as inputs; inputs.ensure_all(*sys.argv[1:])"
CORA = ("--label", "label", "--model", "gcn", "--hidden", 16)  # `gcn-cora` of `accuracy`.
TESTS_SHARE = 0.5  # Of the time that is left, if other stages follow.


class Stopped(BaseException):
    """Like KeyboardInterrupt, it must pass every `except Exception`."""


class Run:
    def __init__(self, args: Namespace, suites: dict[str, Suite], card: dict, start: float) -> None:
        """`start` is by the monotonic clock."""
        self._args, self._start, self._deadline = args, start, start + args.seconds
        self._rules = Rules(
            args.rounds,
            2,
            args.timeout,
            device=args.device,
            turn_seconds=GPU_TURN_SECONDS,
            hurry=True,
        )
        self._record = Record(args.out / "results.json", self._rules, card)
        self._suites = {name: self._record.begin(name, suite) for name, suite in suites.items()}
        self._trainings = self._plan_trainings()
        self._data = self._record.data
        self._data |= {"stages": args.stages, "demo": {}, "tests": None, "cora": {}, "problems": []}

    def run(self) -> bool:
        """Whether all that was asked for ended well, whatever the speeds and accuracies."""
        self._save()
        try:
            with ExitStack() as stack, _stop_at(self._deadline):
                self._stages(stack)
        except Stopped as reason:
            self._data["problems"].append(f"Stopped by {reason}.")
        finally:
            print(f"\n{self._save()}", end="", flush=True)
        data = self._data
        trainings = [*data["demo"].values(), *data["cora"].values()]
        return (
            self._record.is_sound()
            and not (data["left_out"] or data["problems"])
            and not any("failed" in result for result in trainings)
            and (not data["tests"] or data["tests"]["outcome"] == "passed")
        )

    def _plan_trainings(self) -> dict[str, dict[str, tuple]]:
        """For each stage, the options of `halograph train` by row."""
        args, rows = self._args, {}
        rows["demo"] = {f"workers-{n}": ("--demo", "--workers", n) for n in (1, 2)}
        if args.data and (args.data / "cora").is_dir():
            files = (args.data / "cora/edges.csv", "--nodes", args.data / "cora/nodes.parquet")
            rows["cora"] = {f"seed-{n}": (*files, *CORA, "--seed", n) for n in range(args.seeds)}
        return {stage: rows[stage] for stage in args.stages if stage in rows}

    def _stages(self, stack: ExitStack) -> None:
        args = self._args
        self._train("demo")
        # Graphs are made during the stages that time nothing.
        forms = {form for s in self._suites.values() for c in s.contenders for form in c.forms}
        makers = [
            stack.enter_context(
                background(args.out / f"graph-{g}.log", "-c", MAKE_GRAPH, args.work / g, *forms)
            )
            for g in (args.graphs if forms else [])
        ]
        if "tests" in args.stages:
            self._test()
        self._train("cora")
        for maker in makers:
            maker.wait()  # What it failed to make is tried again by the suite that needs it.
        for name, suite in self._suites.items():
            self._race(name, suite)

    def _train(self, stage: str) -> None:
        args = self._args
        for row, options in self._trainings.get(stage, {}).items():
            log = args.out / f"{stage}-{row}.log"
            result = checks.train(log, args.timeout, *options, "--device", args.device)
            self._data[stage][row] = result
            self._report(verdict.of_training(stage, row, result))

    def _test(self) -> None:
        args, outcome = self._args, "unfinished"
        log, left = args.out / "tests.log", self._deadline - time.monotonic()
        share = left - checks.REPORT_SECONDS if args.stages[-1] == "tests" else TESTS_SHARE * left
        log.write_text("")
        try:
            outcome = checks.test(log, args.tests, args.device, args.timeout, share)
        finally:
            self._data["tests"] = {"outcome": outcome, **checks.tally(log)}
            self._report(verdict.of_tests(self._data["tests"]))

    def _race(self, name: str, suite: Suite) -> None:
        with Lineup(suite.contenders, self._rules) as lineup:
            for graph in self._args.graphs:
                try:
                    for row in self._record.measure(name, suite, lineup, self._args.work / graph):
                        self._report(markdown.progress(name, row))
                except Exception as error:  # Such as a graph that cannot be read or converted.
                    lineup.close(patient=False)
                    self._data["problems"].append(f"{name} {graph} failed: {error!r}")
                    self._report(self._data["problems"][-1])

    def _report(self, line: str) -> None:
        self._save()
        print(f"[{self._data['seconds']:.0f} s, {self._data['card']['name']}] {line}", flush=True)

    def _save(self) -> str:
        self._data |= {"left_out": self._left_out(), "seconds": time.monotonic() - self._start}
        self._record.save()
        text = f"{markdown.render(self._data)}\n\n{verdict.render(self._data)}\n"
        write_whole(self._args.out / "results.md", text)
        return text

    def _left_out(self) -> list[str]:
        data, left = self._data, []
        for stage in self._args.stages:
            if stage in self._trainings:
                left += [f"{stage} {r}" for r in self._trainings[stage] if r not in data[stage]]
            elif stage in self._suites:
                done = {(row["graph"], row["name"]) for row in data["suites"][stage]["rows"]}
                rows = [
                    (g, row.name) for g in self._args.graphs for row in self._suites[stage].rows
                ]
                left += [" ".join((stage, *row)) for row in rows if row not in done]
            elif stage == "tests" and not data["tests"]:
                left.append(stage)
        return left


@contextmanager
def _stop_at(deadline: float) -> Iterator[None]:
    """Raise `Stopped` at the deadline, or when the process is told to end."""

    def stop(number: int, _: object) -> None:
        raise Stopped("the deadline" if number == signal.SIGALRM else signal.Signals(number).name)

    if (left := deadline - time.monotonic()) <= 0:
        raise Stopped("the deadline")
    numbers = (signal.SIGALRM, signal.SIGINT, signal.SIGTERM)
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        signal.setitimer(signal.ITIMER_REAL, left)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in handlers.items():
            signal.signal(number, handler)
