"""The folder that a run leaves. It appears whole, or not at all."""

import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from halograph import __version__
from halograph.errors import HalographError
from halograph.store import folder as store_folder

FORMAT = "halograph-run"
VERSION = 1

EMBEDDINGS = "embeddings.parquet"
EMBEDDINGS_NPY = "embeddings.npy"
METRICS = "metrics.jsonl"
PLACEMENT = "placement.npy"
PREDICTIONS = "predictions.parquet"
RELATIONS = "relations.parquet"
STORE = "store"
SUMMARY = "summary.json"
TRACE = "trace.json"
VECTORS = "vectors.parquet"
WEIGHTS = "model.safetensors"
_FILES = {EMBEDDINGS, METRICS, PLACEMENT, PREDICTIONS, SUMMARY, TRACE, WEIGHTS, ".DS_Store"}
_FILES |= {EMBEDDINGS_NPY, RELATIONS, VECTORS}


def fresh_path(name: str) -> Path:
    """A path under ./runs that no other run takes, even one started in the same second."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}")


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    header = {"format": FORMAT, "version": VERSION, "halograph": __version__}
    (folder / SUMMARY).write_text(json.dumps(header | summary, indent=2, default=str) + "\n")


def read_placement(run: Path, fingerprint: str, workers: int) -> np.ndarray:
    """[nodes]: the placement that a run ended with, if that was on this graph and these workers."""
    run = Path(os.path.expanduser(run))  # noqa: PTH111 (pathlib raises for an unknown user)
    summary = _read_summary(run)
    if summary is None:
        raise HalographError(f"--placement {run} is not a run folder.")
    try:
        theirs = (summary["graph"]["fingerprint"], summary["settings"]["workers"])
        placement = np.load(run / PLACEMENT)
    except (EOFError, KeyError, OSError, TypeError, ValueError) as error:
        raise HalographError(f"--placement {run} is damaged ({error}). Leave it out.") from None
    if theirs != (fingerprint, workers):
        other = (
            "another graph" if theirs[0] != fingerprint else f"{theirs[1]} workers, not {workers}"
        )
        raise HalographError(f"--placement {run} was found for {other}. Leave it out.")
    return placement


@contextmanager
def staged(path: Path, *, overwrite: bool, inputs: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield a hidden folder to fill, which becomes `path` if the block succeeds."""
    path = path.expanduser().resolve()
    _check_destination(path, overwrite, inputs)
    staging = store_folder.staging_for(path)
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise HalographError(
            f"Cannot create the run folder {path}: {error.strerror}. Choose another --out."
        ) from None
    try:
        yield staging
        for file in staging.iterdir():
            if file.is_file():
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    try:
        _check_destination(path, overwrite, inputs)  # Hours may have passed.
        store_folder.swap(staging, path)
    except (HalographError, OSError) as error:
        raise HalographError(f"{error}\nThe finished run is in {staging} instead.") from None


def _check_destination(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    if Path.cwd().is_relative_to(path):
        raise HalographError(f"--out {path} holds the current folder. Give the run its own.")
    for source in (source.expanduser().resolve() for source in inputs):
        if source.is_relative_to(path):
            raise HalographError(f"--out {path} holds the input {source}. Choose another --out.")
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    summary = _read_summary(path)
    if summary is None:
        raise HalographError(
            f"{path} exists and is not a run folder, so it is never replaced. Choose another --out."
        )
    if not overwrite:
        raise HalographError(
            f"There is a run at {path} already. "
            "Replace it with --overwrite, or choose another --out."
        )
    for entry in path.iterdir():
        if entry.name == STORE == summary.get("store"):
            store_folder.check_destination(entry, overwrite=True)
        elif entry.name not in _FILES:
            raise HalographError(
                f"Replacing the run would delete {entry}, which is no part of it. "
                "Move that away, or choose another --out."
            )


def _read_summary(folder: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and summary.get("format") == FORMAT else None
