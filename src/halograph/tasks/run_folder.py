"""The folder that a run leaves. It is finished once it has a summary."""

import fcntl
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from halograph import __version__
from halograph.errors import HalographError
from halograph.store import folder as store_folder

FORMAT = "halograph-run"
VERSION = 1

CHECKPOINTS = "checkpoint"
EMBEDDINGS = "embeddings.parquet"
EMBEDDINGS_NPY = "embeddings.npy"
METRICS = "metrics.jsonl"
PLACEMENT = "placement.npy"
PREDICTIONS = "predictions.parquet"
RELATIONS = "relations.parquet"
REPORT = "report.html"
STORE = "store"
SUMMARY = "summary.json"
TENSORBOARD = "tensorboard"
TRACE = "trace.json"
UNFINISHED = "unfinished"
VECTORS = "vectors.parquet"
WEIGHTS = "model.safetensors"
_FILES = {EMBEDDINGS, METRICS, PLACEMENT, PREDICTIONS, SUMMARY, TRACE, WEIGHTS, ".DS_Store"}
_FILES |= {EMBEDDINGS_NPY, RELATIONS, VECTORS, CHECKPOINTS, REPORT, TENSORBOARD, UNFINISHED}


def fresh_path(name: str) -> Path:
    """A path under ./runs that no other run takes, even one started in the same second."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}")


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    header = {"format": FORMAT, "version": VERSION, "halograph": __version__}
    write_text(folder / SUMMARY, json.dumps(header | summary, indent=2, default=str) + "\n")


def write_text(path: Path, text: str) -> None:
    """Whole or not at all."""
    draft = store_folder.staging_for(path)
    try:
        draft.write_text(text, "utf-8")
        sync(draft)
        draft.replace(path)
    except OSError as error:
        raise HalographError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)


def finished_summary(run: Path) -> dict[str, Any]:
    if (summary := read_summary(run)) is None:
        is_begun = (run / UNFINISHED).is_file()
        problem = "is unfinished. Finish it with --resume" if is_begun else "is not a run folder"
        raise HalographError(f"{run} {problem}.")
    if summary["version"] > VERSION:
        raise HalographError(f"{run} is of a later release. Run `pip install -U halograph`.")
    return summary


def read_placement(run: Path, fingerprint: str, workers: int) -> np.ndarray:
    """[nodes]: the placement that a run ended with, if that was on this graph and these workers."""
    run = Path(os.path.expanduser(run))  # noqa: PTH111 (pathlib raises for an unknown user)
    summary = read_summary(run)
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


def identify(graph: Any) -> dict[str, Any]:
    """The summary's `graph`, of a store or of its `Facts`."""
    return {"nodes": graph.num_nodes, "edges": graph.num_edges, "fingerprint": graph.fingerprint}


def check_same_graph(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    if ours != theirs:
        counts = [name for name in ("nodes", "edges") if ours[name] != theirs[name]]
        said = " and ".join(f"{ours[name]:,} {name}, not {theirs[name]:,}" for name in counts)
        raise HalographError(
            f"Cannot resume: this graph has {said or 'other ids, edges, features or labels'} "
            "(against the run's). Give the run's own graph, or start a new run."
        )


def checkpoint_numbers(folder: Path) -> list[int]:
    """The newest first."""
    names = (path.name for path in (folder / CHECKPOINTS).glob("*"))
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def staged(
    path: Path, *, overwrite: bool, resume: bool = False, inputs: Sequence[Path] = ()
) -> Iterator[Path]:
    """Yield the folder to work in, which is a finished run at `path` if the block succeeds.

    That is `path` itself, or a hidden one beside a run that is to be replaced. If the block
    fails, the folder stays only if it has something to resume from.
    """
    path = path.expanduser().resolve()
    beside = path.with_name(f".{path.name}.partial-next")
    if Path.cwd().is_relative_to(path):
        raise HalographError(f"--out {path} holds the current folder. Give the run its own.")
    is_taken, is_unfinished = _is_run(path), (path / UNFINISHED).is_file()
    in_place = not is_taken or (resume and (is_unfinished or not overwrite))
    folder = path if in_place and not (resume and checkpoint_numbers(beside)) else beside
    if folder == beside:
        _check_replaceable(path, overwrite or resume, inputs)
    elif read_summary(path) is not None and not checkpoint_numbers(path):
        raise HalographError(
            f"The run at {path} is finished, and has no checkpoint to go on from. "
            "Replace it with --overwrite, or choose another --out."
        )
    existed, replaces = folder.exists(), is_taken and folder == beside
    with _locked(path, path) if replaces else nullcontext(), _locked(folder, path):
        if folder == beside and not resume:
            _remove(*folder.iterdir())
        elif folder == path and (beside / UNFINISHED).is_file():  # A replacement, given up.
            with _locked(beside, path):
                _remove(beside)
        _remove(*folder.glob(".*.partial*"), *folder.glob(f"{CHECKPOINTS}/.*"))
        try:
            (folder / UNFINISHED).write_text("Go on with --resume.\n")
            yield folder
            for file in filter(Path.is_file, folder.iterdir()):
                sync(file)
        except BaseException:
            _remove(*folder.glob(".*.partial*"), *folder.glob(f"{CHECKPOINTS}/.*"))
            if (folder / SUMMARY).exists():
                _remove(folder / UNFINISHED)
            elif not checkpoint_numbers(folder) and not (is_taken and folder == path):
                _remove(*(folder / name for name in {*_FILES, STORE}))
                if folder == beside or not existed:
                    with suppress(OSError):  # The user has put something there.
                        folder.rmdir()
            raise
        (folder / UNFINISHED).unlink()
        try:
            if folder == beside:
                _check_replaceable(path, True, inputs)  # Hours may have passed.
                _remove(path.with_name(f".{path.name}.replaced-next"))  # Of a swap that was killed.
                store_folder.swap(beside, path)
        except (HalographError, OSError) as error:
            raise HalographError(f"{error}\nThe finished run is in {beside} instead.") from None


@contextmanager
def _locked(folder: Path, path: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise HalographError(
            f"Cannot create the run folder {path}: {error.strerror}. Choose another --out."
        ) from None
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise HalographError(f"Another process is writing the run {path}.") from None
        yield
    finally:
        os.close(descriptor)


def _is_run(path: Path) -> bool:
    """False if nothing is there. Anything else is refused."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return False
    if read_summary(path) is None and not (path / UNFINISHED).is_file():
        raise HalographError(
            f"{path} exists and is not a run folder, so it is never replaced. Choose another --out."
        )
    return True


def _check_replaceable(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    for source in (source.expanduser().resolve() for source in inputs):
        if source.is_relative_to(path):
            raise HalographError(f"--out {path} holds the input {source}. Choose another --out.")
    if not _is_run(path):
        return
    if not overwrite:
        raise HalographError(
            f"There is a run at {path} already. "
            "Go on with --resume, replace it with --overwrite, or choose another --out."
        )
    summary = read_summary(path) or {"store": STORE}
    for entry in [*path.iterdir(), *path.glob(f"{CHECKPOINTS}/*")]:
        is_checkpoint = entry.parent != path and entry.name.isdecimal()
        if entry.name == STORE == summary.get("store"):
            store_folder.check_destination(entry, overwrite=True)
        elif not (entry.name in _FILES or is_checkpoint or entry.match(".*.partial*")):
            raise HalographError(
                f"Replacing the run would delete {entry}, which is no part of it. "
                "Move that away, or choose another --out."
            )


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def read_summary(folder: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and summary.get("format") == FORMAT else None
