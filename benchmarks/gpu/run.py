"""The order of work. Graphs are made and contenders start during the tests; timing comes after."""

import signal
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benchmarks import markdown
from benchmarks.gpu import verdict
from benchmarks.gpu.background import background, last_line
from benchmarks.lineup import Lineup
from benchmarks.process import BenchmarkError
from benchmarks.record import Record
from benchmarks.rules import GPU_TURN_SECONDS, Rules
from benchmarks.suites import Suite

MAKE_GRAPH = "import sys, benchmarks.inputs as inputs; inputs.ensure_all(*sys.argv[1:])"
TEST_LOG = "tests.log"
TESTS_SHARE = 0.6  # Of the time, at most, so that hanging tests leave some for the benchmarks.
WORK_SHARE = 0.98  # The rest is for ending the processes and writing the results.
ANSWER_SECONDS = 120  # A contender that hangs loses one graph, not all.


class Stopped(BaseException):
    """Like KeyboardInterrupt, it must pass every `except Exception`."""


def run(args: Namespace, suites: dict[str, Suite], card: dict, start: float) -> bool:
    """Whether the tests passed and every row was measured. `start` is by the monotonic clock."""
    rules = Rules(
        args.rounds,
        2,
        ANSWER_SECONDS,
        device=args.device,
        turn_seconds=GPU_TURN_SECONDS,
        hurry=True,
    )
    record = Record(args.out / "results.json", rules, card)
    data = record.data
    data["tests"] = {"outcome": "skipped" if args.no_tests else "unfinished", "summary": ""}
    data["problems"] = []
    suites = {name: record.begin(name, suite) for name, suite in suites.items()}
    try:
        with ExitStack() as stack:
            _work(args, suites, record, rules, stack, start)
    except Stopped as reason:
        data["problems"].append(f"Stopped by {reason}.")
    finally:
        data["left_out"] = verdict.left_out(data, suites, args.graphs)
        data["seconds"] = time.monotonic() - start
        record.save()
        text = f"{markdown.render(data)}\n\n{verdict.render(data, args.graphs)}\n"
        (args.out / "results.md").write_text(text)
        print(text, end="")
    return data["tests"]["outcome"] in ("passed", "skipped") and not data["left_out"]


def _work(
    args: Namespace,
    suites: dict[str, Suite],
    record: Record,
    rules: Rules,
    stack: ExitStack,
    start: float,
) -> None:
    problems = record.data["problems"]
    forms = {form for suite in suites.values() for c in suite.contenders for form in c.forms}
    logs = {graph: args.out / f"graph-{graph}.log" for graph in args.graphs}
    makers = {
        graph: stack.enter_context(background(log, "-c", MAKE_GRAPH, args.work / graph, *forms))
        for graph, log in logs.items()
    }
    lineups = {name: stack.enter_context(Lineup(s.contenders, rules)) for name, s in suites.items()}
    for lineup in lineups.values():
        lineup.start()

    options = (args.tests, "--device", args.device, "-m", "device", "-v", "--durations=10")
    with ExitStack() as testing:
        if not args.no_tests:
            tests = testing.enter_context(background(args.out / TEST_LOG, "-m", "pytest", *options))
        # Only now: a stop in the middle of starting a process would lose hold of it.
        stack.enter_context(_stop_at(start + WORK_SHARE * args.seconds))
        if not args.no_tests:
            record.data["tests"] = _await_tests(tests, args, start + TESTS_SHARE * args.seconds)
            record.save()
    graphs = [graph for graph, maker in makers.items() if maker.wait() == 0]
    problems += [f"Making {g} failed: {last_line(logs[g])}" for g in args.graphs if g not in graphs]

    # Graph by graph, so that an early end leaves something of each suite.
    for graph in graphs:
        for name, suite in suites.items():
            for lineup in lineups.values():  # Nobody may be importing while another is timed.
                with _surviving(lineup, problems, "Starting the contenders"):
                    lineup.ready()
            with _surviving(lineups[name], problems, f"{name} on {graph}"):
                record.measure(name, suite, lineups[name], args.work / graph)
    for lineup in lineups.values():
        lineup.close(patient=False)


def _await_tests(tests: subprocess.Popen, args: Namespace, until: float) -> dict:
    log = args.out / TEST_LOG
    print(f"Running the tests, with their output in {log}", file=sys.stderr)
    try:
        outcome = "failed" if tests.wait(until - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "unfinished"
        tests.send_signal(signal.SIGINT)  # Lets it report the failures so far.
        time.sleep(0.01 * args.seconds)
    print(f"Tests {outcome}: {last_line(log)}", file=sys.stderr)
    return {"outcome": outcome, "summary": last_line(log)}


@contextmanager
def _surviving(lineup: Lineup, problems: list[str], what: str) -> Iterator[None]:
    """Note a failure, and go on with new processes."""
    try:
        yield
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        lines = str(error).splitlines()
        problems.append(f"{what}: {' '.join(dict.fromkeys([lines[0], lines[-1]]))}")
        lineup.close(patient=False)


@contextmanager
def _stop_at(deadline: float) -> Iterator[None]:
    """Raise `Stopped` at the deadline, or when the process is told to end."""

    def stop(number: int, _: object) -> None:
        raise Stopped("the deadline" if number == signal.SIGALRM else signal.Signals(number).name)

    numbers = (signal.SIGALRM, signal.SIGINT, signal.SIGTERM)
    handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in handlers.items():
            signal.signal(number, handler)
