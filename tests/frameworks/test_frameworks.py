"""JAX and TensorFlow fix their devices at the start, so each is checked in a new process."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TWO_PROCESSES = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 2)
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
from halograph import HalographError
from halograph.jax import ShardedMatrix
from matrices import SQUARE, assert_close, problem
mesh = jax.sharding.Mesh(jax.devices(), "rows")
a, (x, weight, expected) = ShardedMatrix(SQUARE, mesh), problem(SQUARE, 3)
def loss(x, values, a):
    return (a.gather(a.with_values(values) @ a.scatter(x)) * weight).sum()
gradients = jax.jit(jax.grad(loss, (0, 1)))(x, SQUARE.data, a)
assert_close([a.gather(a @ a.scatter(x)), *gradients], expected, 1e-5)
try:
    ShardedMatrix(SQUARE * (1 + rank), mesh)
except HalographError as error:
    print(mesh.size, error)
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
@pytest.mark.in_ci
def test_products_in(framework):
    options = ["-q", "--confcutdir", HERE, "-o", f"pythonpath={HERE}", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, HERE / f"on_{framework}.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=880)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.in_ci
def test_jax_on_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", TWO_PROCESSES, address]
    pair = [subprocess.Popen([*command, rank], cwd=HERE, stdout=subprocess.PIPE) for rank in "01"]
    try:
        for process in pair:
            assert b"4 The processes gave" in process.communicate(timeout=200)[0]
    finally:
        for process in pair:
            process.kill()
            process.communicate()


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_a_missing_framework_gives_the_command(framework):
    code = f"import sys; sys.modules['{framework}'] = None; import halograph.{framework}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert f"pip install 'halograph[{framework}]'" in done.stderr
