"""Compiled kernels are kept on disk for just as long as what they inline stays the same."""

import errno
import importlib
import sys

import pytest

from halograph.kernels import jit

FILES = {
    "constants": "DIRECT = 1\nDOTTED = (10,)\nUNUSED = 0",
    "inner": """
from numba.extending import intrinsic

@intrinsic
def hundreds(_):
    from numba import int64
    return int64(), lambda context, *_: context.get_constant(int64, 100)
""",
    "helpers": """
from numba import njit
from toy import inner

@njit(inline="always")
def helper():
    return 1000 + inner.hundreds()
""",
    "main": """
from halograph.kernels.jit import kernel
from toy import constants
from toy.constants import DIRECT
from toy.helpers import helper

@kernel
def total():
    return helper() + constants.DOTTED[0] + DIRECT
""",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "toy"
    folder.mkdir()
    for name, text in FILES.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # It misses edits within one second.
    yield folder
    forget()


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


def fresh_kernel():
    forget()
    jit._file_hash.cache_clear()
    return importlib.import_module("toy.main").total


def result_and_hits():
    kernel = fresh_kernel()
    return kernel(), kernel.stats.cache_hits.total()


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("helpers", "1000", "2000", 2111),
        ("inner", "100", "200", 1211),
        ("constants", "(10,)", "(20,)", 1121),
        ("constants", "DIRECT = 1", "DIRECT = 2", 1112),
    ],
)
def test_a_change_to_what_is_inlined_compiles_again(package, file, old, new, expected):
    assert result_and_hits() == (1111, 0)
    edit(package / f"{file}.py", old, new)
    assert result_and_hits() == (expected, 0)
    assert result_and_hits() == (expected, 1)


def test_other_changes_keep_the_code(package):
    assert result_and_hits() == (1111, 0)
    edit(package / "constants.py", "UNUSED = 0", "UNUSED = 1")
    assert result_and_hits() == (1111, 1)


def test_a_process_that_outlives_an_upgrade_leaves_no_old_code(package):
    old = fresh_kernel()
    edit(package / "helpers.py", "1000", "2000")
    assert old() == 1111
    assert result_and_hits() == (2111, 0)


def test_a_full_disk_costs_only_the_cache(monkeypatch, tmp_path):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def seven():
        return 7

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._save_data", no_room)
    assert jit.kernel(seven)() == 7
    assert not list(tmp_path.rglob("*.nbi"))
