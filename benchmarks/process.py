"""The harness's handle on a contender's processes."""

import json
import os
import re
import select
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.suites import Contender

ROOT = Path(__file__).resolve().parent.parent
ENTRY = "import json, sys, benchmarks.worker as w; w.main(*json.loads(sys.argv[1]))"
OUT_OF_MEMORY = "out of device memory"


class BenchmarkError(Exception):
    """A measurement could not be made, or cannot be trusted."""


def cause(output: str) -> str:
    """Why a program failed, in one line. CUDA's advice follows the exception, and is left out."""
    lines = output.strip().splitlines() or [""]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    line = (errors or lines)[-1]
    # cuSPARSE and cuBLAS report a lack of memory in their own words.
    if re.search("CUDA.*out of memory|_ALLOC_FAILED|insufficient.resources", line, re.IGNORECASE):
        return OUT_OF_MEMORY
    return line[:300]


class ContenderError(BenchmarkError):
    """It died or hung. The message ends with its last output, and `reason` is one line."""

    def __init__(self, name: str, what: str, output: str) -> None:
        super().__init__(f"Contender {name!r} {what}.\n{output}".strip())
        why = cause(output)
        self.reason = why if why == OUT_OF_MEMORY else f"{what}. {why}".strip()


class Process:
    """Starts a contender, and ends it on `close`."""

    def __init__(self, contender: Contender, python: str, device: str, timeout: float) -> None:
        self._name = contender.name
        self._workers = contender.launch["workers"] if contender.launch else 1
        self._timeout = timeout
        self._request: str | None = "start"  # What it is busy with.
        self._links: list[socket.socket] = []
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        address = str(Path(self._folder.name, "socket"))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [
                    python,
                    "-c",
                    ENTRY,
                    json.dumps([address, contender.job, contender.launch, device]),
                ],
                cwd=ROOT,
                env=os.environ | contender.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # So that its workers can be ended with it.
            )

    def send(self, request: str, **arguments) -> None:
        self._request = request
        while len(self._links) < self._workers:
            self._await(self._listener, "start")
            self._links.append(self._listener.accept()[0])
        try:
            for link in self._links:
                link.sendall(json.dumps([request, arguments]).encode() + b"\n")
        except ConnectionError:
            raise self._died(request) from None

    def receive(self) -> list:
        """Every worker's reply."""
        try:
            replies = [self._reply(link, self._request) for link in self._links]
        except ConnectionError:
            raise self._died(self._request) from None
        self._request = None
        return replies

    def hang_up(self) -> None:
        """Tell it to exit, without waiting."""
        for link in (*self._links, self._listener):
            link.close()

    def close(self, *, patient: bool = True) -> None:
        self.hang_up()
        if self._request or not patient or not self._exits_soon():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._folder.cleanup()

    def _reply(self, link: socket.socket, request: str) -> object:
        line = b""
        while not line.endswith(b"\n"):
            self._await(link, request)
            if not (piece := link.recv(65536)):
                raise ConnectionError
            line += piece
        return json.loads(line)

    def _await(self, link: socket.socket, request: str) -> None:
        waited = 0
        while not select.select([link], [], [], 1)[0]:
            waited += 1
            if self._process.poll() is not None:
                raise self._died(request)
            if waited >= self._timeout:
                raise self._error(f"did not answer {request!r} in {waited} s (see --timeout)")

    def _exits_soon(self) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        return self._process.returncode is not None

    def _died(self, request: str) -> ContenderError:
        self._exits_soon()  # Lets it finish writing the cause.
        code = self._process.returncode
        hint = ", perhaps out of memory" if code == -signal.SIGKILL else ""
        return self._error(f"died during {request!r} (exit code {code}{hint})")

    def _error(self, what: str) -> ContenderError:
        output = "\n".join(self._log.read_text(errors="replace").splitlines()[-30:])
        return ContenderError(self._name, what, output)


def why_missing(package: str, python: str | None) -> str | None:
    """Why a peer cannot run, or None if it can."""
    if python is None:
        return f"no --{package}-python was given"
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    try:
        found = subprocess.run([python, "-c", probe], capture_output=True).returncode == 0
    except OSError:
        return f"--{package}-python cannot be run"
    return None if found else f"--{package}-python has no {package}"
