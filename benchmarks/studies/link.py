"""Two network namespaces, joined by a link that can be slowed and leading nowhere else."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.rows import BenchmarkError

DEVICE = "link0"  # In both namespaces.
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Reserved for examples.


@contextmanager
def namespaces() -> Iterator[list[str]]:
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        raise BenchmarkError("Making network namespaces needs root, and iproute2's ip and tc.")
    names = [f"halograph-{os.getpid()}-{end}" for end in range(2)]
    with ExitStack() as stack:
        for name in names:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {names[0]} link add {DEVICE} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/30 dev {DEVICE}")
            # With jumbo frames, headers add under 1% to what the throttle counts.
            _run(f"ip -n {name} link set {DEVICE} mtu 9000 up")
            _run(f"ip -n {name} link set lo up")
        yield names


@contextmanager
def throttled(bytes_per_second: float) -> Iterator[None]:
    """Slow what this process's namespace sends."""
    # A burst passes at full speed, so it is kept to a millisecond's worth or one large segment.
    burst = max(2**17, round(bytes_per_second / 1000))
    bucket = f"rate {round(8 * bytes_per_second)}bit burst {burst} limit {2**26}"
    _run(f"tc qdisc add dev {DEVICE} root tbf {bucket}")
    try:
        yield
    finally:
        _run(f"tc qdisc delete dev {DEVICE} root")


def bytes_sent() -> int:
    """By this process's namespace, so far."""
    return int(Path(f"/sys/class/net/{DEVICE}/statistics/tx_bytes").read_text())


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
