"""Commands that meet a signal or a full disk. They are forked, so they need not import again."""

import itertools
import multiprocessing
import os
import resource
import sys
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass

from halograph.__main__ import main

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"}


@dataclass
class Ending:
    status: int  # Negative for a signal that nothing caught.
    message: str
    changes: int  # To the file system.
    files: int  # That were opened for writing.


def forked(*arguments, signal=None, after=None, at_change=None, full_at=None, prepare=None):
    """Run a command, or a function. It gets `signal` after so many seconds, or just before a
    change to the file system. From the file `full_at` on, no file can grow beyond a few bytes."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def child():
        changes, files = itertools.count(), itertools.count()

        def watch(event, details):
            writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            if writes and next(files) == full_at:
                resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8))
            if (writes or event in _CHANGES) and next(changes) == at_change:
                os.kill(os.getpid(), signal)

        sys.stdout, sys.stderr = (open(os.devnull, "w") for _ in range(2))  # noqa: PTH123, SIM115
        os.dup2(sys.stderr.fileno(), 2)
        sys.argv = ["halograph", *map(str, arguments)]
        code = None
        try:
            if prepare:
                prepare()
            sys.addaudithook(watch)
            arguments[0]() if callable(arguments[0]) else main()
        except SystemExit as ending:
            code = ending.code
        except BaseException:
            code = traceback.format_exc()
        status = 1 if isinstance(code, str) else code or 0
        theirs.send(Ending(status, code if status == 1 else "", next(changes), next(files)))
        os._exit(0)

    with ours, theirs, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of forking beside threads, which the child does not use.
        (process := context.Process(target=child)).start()
        try:
            if after is not None and not ours.poll(after):
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal)
            process.join(120)
            assert process.exitcode is not None
            return ours.recv() if ours.poll() else Ending(process.exitcode, "", 0, 0)
        finally:
            process.kill()


def write_files(folder):
    """A small graph as edges.csv and nodes.csv. Returns the arguments that name them."""
    edges = "".join(f"n{i},n{(i + k) % 40},{k}\n" for i in range(40) for k in (2, 6, 7))
    nodes = "".join(f"n{i},{i % 2 + i % 7 / 5},{i % 3},{'ab'[i % 2]}\n" for i in range(40))
    (folder / "edges.csv").write_text(f"source,target,weight\n{edges}")
    (folder / "nodes.csv").write_text(f"id,size,age,label\n{nodes}")
    return [folder / "edges.csv", "--nodes", folder / "nodes.csv", "--label", "label"]
