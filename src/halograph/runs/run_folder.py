"""The folder that a run leaves. It is finished once it has a summary."""

import json
import os
import secrets
import time
from pathlib import Path
from typing import Any

import numpy as np

from halograph import __version__
from halograph.base import checksums
from halograph.base.atomic import NEXT, replacing, sync
from halograph.base.errors import HalographError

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
SPLIT = "split.npz"
STORE = "store"
SUMMARY = "summary.json"
TENSORBOARD = "tensorboard"
TRACE = "trace.json"
UNFINISHED = "unfinished"
VECTORS = "vectors.parquet"
WEIGHTS = "model.safetensors"
FILES = {EMBEDDINGS, METRICS, PLACEMENT, PREDICTIONS, SUMMARY, TRACE, WEIGHTS, ".DS_Store"}
FILES |= {EMBEDDINGS_NPY, RELATIONS, VECTORS, CHECKPOINTS, REPORT, TENSORBOARD, UNFINISHED, SPLIT}
# The summary has a checksum of every other file. The report can be written again at any time.
UNLISTED = {SUMMARY, REPORT, UNFINISHED, CHECKPOINTS, TENSORBOARD, ".DS_Store"}
MODELS = (WEIGHTS, EMBEDDINGS)  # What `train` and `embed` have learnt.
KEPT_CHECKPOINTS = 2


def fresh_path(name: str) -> Path:
    """A path under ./runs that no other run takes, even one started in the same second."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}")


def extended(folder: Path) -> Path | None:
    """The finished run that goes on in `folder`, if one does."""
    return folder.parent if folder.name == NEXT else None


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    """This finishes the run, so its other files must be there."""
    files = _checksums(folder)
    for name in files:
        sync(folder / name)
    if (run := extended(folder)) is not None:  # What is not written again stays.
        files = ((read_summary(run) or {}).get("files") or _checksums(run)) | files
    header = {"format": FORMAT, "version": VERSION, "halograph": __version__}
    document = checksums.with_checksum(header | summary | {"files": files})
    with replacing(folder / SUMMARY) as file:
        file.write(json.dumps(document, indent=2, default=str).encode() + b"\n")


def is_finished(folder: Path) -> bool:
    """Whether it has a summary of ours, even a damaged one."""
    try:
        text = (folder / SUMMARY).read_bytes()
    except OSError:
        return False
    # Either mark will do, since damage may have hit the other.
    has_release = b'"halograph":' in text and (folder / METRICS).exists()
    return has_release or f'"{FORMAT}"'.encode() in text


def read_summary(folder: Path) -> dict[str, Any] | None:
    """None unless the folder is a finished run."""
    if not is_finished(folder):
        return None
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        is_intact = checksums.is_intact(summary) and summary["format"] == FORMAT
        is_later = summary["version"] > VERSION
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        is_intact = False
    if not is_intact:
        raise damaged(folder, SUMMARY)
    if is_later:
        raise HalographError(f"{folder} is of a later release. Run `pip install -U halograph`.")
    return summary


def own_files(folder: Path) -> set[str]:
    """The names that the run there has written, or may yet write. Others are the user's."""
    try:
        summary = read_summary(folder)
    except HalographError:  # A damaged run can be replaced.
        summary = None
    # Runs from before there were checksums have no split either.
    return FILES if summary is None else {*summary.get("files", FILES - {SPLIT}), *UNLISTED}


def verify(file: Path, summary: dict[str, Any]) -> None:
    """Against its checksum in the summary, where that has one."""
    expected = summary.get("files", {}).get(file.name)
    if expected is not None and checksums.of_file(file) != expected:
        raise damaged(file.parent, file.name)


def damaged(run: Path, name: str, how: str = "has changed since it was written") -> HalographError:
    return HalographError(
        f"The run {run} is damaged: {name} {how}. Restore that file from a copy, or train again."
    )


def read_placement(run: Path, fingerprint: str, workers: int) -> np.ndarray:
    """[nodes]: the placement that a run ended with, if that was on this graph and these workers."""
    run = Path(os.path.expanduser(run))  # noqa: PTH111 (pathlib raises for an unknown user)
    summary = read_summary(run)
    if summary is None:
        raise HalographError(f"--placement {run} is not a run folder.")
    try:
        theirs = (summary["graph"]["fingerprint"], summary["settings"]["workers"])
        verify(run / PLACEMENT, summary)
        placement = np.load(run / PLACEMENT)
    except HalographError:
        raise
    except (EOFError, KeyError, OSError, TypeError, ValueError) as error:
        raise HalographError(f"--placement {run} is damaged ({error}). Leave it out.") from None
    if theirs != (fingerprint, workers):
        other = (
            "another graph" if theirs[0] != fingerprint else f"{theirs[1]} workers, not {workers}"
        )
        raise HalographError(f"--placement {run} was found for {other}. Leave it out.")
    return placement


def identify(graph: Any) -> dict[str, Any]:
    """The summary's `graph`, of a store or of its `GraphMetadata`."""
    return {"nodes": graph.num_nodes, "edges": graph.num_edges, "fingerprint": graph.fingerprint}


def check_same_graph(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    if ours != theirs:
        counts = [name for name in ("nodes", "edges") if ours[name] != theirs[name]]
        said = " and ".join(f"{ours[name]:,} {name}, not {theirs[name]:,}" for name in counts)
        raise HalographError(
            f"Cannot resume: this graph has {said or 'other ids, edges, features or labels'} "
            "(against the run's). Give the run's own graph, or start a new run."
        )


def checkpoints_of(folder: Path) -> list[Path]:
    """The newest first. An extension has the finished run's too."""
    homes = filter(None, (folder, extended(folder)))
    paths = (path for home in homes for path in (home / CHECKPOINTS).glob("*"))
    numbered = (path for path in paths if path.name.isdecimal() and path.is_dir())
    return sorted(numbered, key=lambda path: -int(path.name))


def _checksums(folder: Path) -> dict[str, int]:
    paths = (folder / name for name in sorted(FILES - UNLISTED))
    return {path.name: checksums.of_file(path) for path in paths if path.is_file()}
