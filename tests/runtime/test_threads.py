"""Parts run once each, on torch's threads, wherever they are started from."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from halograph.runtime import threads


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_two_parts_run_at_once_and_an_error_in_either_thread_is_raised():
    for failing in (True, False):
        both, caller = threading.Barrier(2, timeout=60), threading.get_ident()

        def run(part, both=both, caller=caller, failing=failing):
            both.wait()
            if (threading.get_ident() == caller) == failing:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            threads.run_parts(2, run)


def test_several_callers_and_nested_calls_lose_no_part():
    def call(_):
        done = []
        threads.run_parts(9, lambda i: threads.run_parts(7, lambda j: done.append(7 * i + j)))
        return sorted(done)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, range(12))) == [list(range(63))] * 12


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    script = """
import os, signal, torch
from halograph.runtime import threads

torch.set_num_threads(2)
threads.run_parts(4, int)
if not os.fork():
    signal.alarm(30)
    done = []
    threads.run_parts(4, done.append)
    os._exit(sorted(done) != [0, 1, 2, 3])
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
