"""The folder that a run leaves. It is finished once it has a summary."""

import json
import os
import secrets
import time
from pathlib import Path
from typing import Any

import numpy as np

from halograph import __version__
from halograph.drafts import replacing
from halograph.errors import HalographError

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
FILES = {EMBEDDINGS, METRICS, PLACEMENT, PREDICTIONS, SUMMARY, TRACE, WEIGHTS, ".DS_Store"}
FILES |= {EMBEDDINGS_NPY, RELATIONS, VECTORS, CHECKPOINTS, REPORT, TENSORBOARD, UNFINISHED}


def fresh_path(name: str) -> Path:
    """A path under ./runs that no other run takes, even one started in the same second."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}")


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    header = {"format": FORMAT, "version": VERSION, "halograph": __version__}
    with replacing(folder / SUMMARY) as file:
        file.write(json.dumps(header | summary, indent=2, default=str).encode() + b"\n")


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


def read_summary(folder: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and summary.get("format") == FORMAT else None
