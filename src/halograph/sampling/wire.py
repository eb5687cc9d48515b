"""Requests as JSON and replies as Arrow, for Flight. Nothing is pickled."""

import base64
import json
import math
from dataclasses import asdict, fields
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from halograph.base.errors import HalographError
from halograph.sampling import requests
from halograph.sampling.requests import Allocate, GraphMetadata, Reply, Request
from halograph.splits.nodes import Split
from halograph.store.labels import Labels
from halograph.store.sets import Sets

VERSION = 4
MOST_REQUEST_BYTES = 2**26

# A request travels under its class's name, so renaming one needs a new VERSION.
_KINDS = {kind.__name__: kind for kind in get_args(Request)}
_PAIRS = {"barred", "pairs"}  # The arrays of shape [2, n]. The others are vectors.


def write_request(request: Request, fingerprint: str) -> bytes:
    given = {name: _write_field(value) for name, value in vars(request).items()}
    message = {"version": VERSION, "store": fingerprint, "kind": type(request).__name__, **given}
    return json.dumps(message, separators=(",", ":")).encode()


def _write_field(value: object) -> object:
    if isinstance(value, Split):
        return [value.seed, base64.b64encode(value.moved).decode()]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def read_request(data: bytes, fingerprint: str) -> Request:
    """Whatever `data` holds, the result has the right types, or this raises `HalographError`."""
    if len(data) > MOST_REQUEST_BYTES:
        raise HalographError(f"A request may have {MOST_REQUEST_BYTES:,} bytes, not {len(data):,}.")
    try:
        message = json.loads(data)
        if message["version"] != VERSION:
            raise HalographError("It runs another release of Halograph. Install the same on both.")
        if message["store"] != fingerprint:
            raise HalographError("It serves a different store. Copy one store to every sampler.")
        kind = _KINDS[message["kind"]]
        if unknown := set(message) - {"version", "store", "kind"} - {f.name for f in fields(kind)}:
            raise KeyError(min(unknown))
        return kind(**{f.name: _read_field(f.name, f.type, message[f.name]) for f in fields(kind)})
    except HalographError:
        raise
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise HalographError(f"The request is malformed ({error!r:.200}).") from None


def _read_field(name: str, kind: Any, value: Any) -> Any:
    if kind == requests.Fanouts:
        _check_length(name, value, 1, requests.MOST_HOPS)
        for hop in value:
            row = hop if type(hop) is list else [hop]
            if not _are_integers(row) or not all(-1 <= n < 2**62 for n in row):
                raise TypeError(f"{name} must be integers from -1 up")
        return value
    if kind is np.ndarray or (value is not None and np.ndarray in get_args(kind)):
        rows = value if name in _PAIRS else [value]
        if not (len(rows) == 1 + (name in _PAIRS) and all(map(_are_integers, rows))):
            raise TypeError(f"{name} must be integers")
        _check_length(name, rows[0], 0, requests.MOST_NODES)
        return np.array(value, np.int64)
    if value is not None and Split in (kind, *get_args(kind)):
        seed, moved = value
        return Split(_read_field(name, int, seed), base64.b64decode(moved, validate=True))
    if type(value) not in (get_args(kind) or [kind]) or not 0 <= (value or 0) < 2**63:
        raise TypeError(f"{name} is of the wrong type or size")
    return value


def _are_integers(row: object) -> bool:
    return type(row) is list and set(map(type, row)) <= {int}


def _check_length(name: str, row: object, least: int, most: int) -> None:
    if type(row) is not list:
        raise TypeError(f"{name} must be a list")
    if not least <= len(row) <= most:
        raise HalographError(f"A request may have {least} to {most:,} {name}, not {len(row):,}.")


def write_reply(reply: Reply) -> pa.Table:
    """One row, with each array as a list and its shape in the field's metadata."""
    columns, schema = [], []
    for name, array in reply.items():
        is_arrow = isinstance(array, pa.Array)
        values = array if is_arrow else pa.array(array.reshape(-1))
        columns.append(pa.LargeListArray.from_arrays([0, len(values)], values))
        shape = json.dumps(None if is_arrow else array.shape)
        schema.append(pa.field(name, columns[-1].type, metadata={"shape": shape}))
    return pa.table(columns, schema=pa.schema(schema))


def read_reply(table: pa.Table, allocate: Allocate) -> Reply:
    table.validate(full=True)
    reply = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        values, shape = column.chunk(0).flatten(), json.loads(field.metadata[b"shape"])
        if shape is not None:  # Flight's buffers are read-only and misaligned.
            arrived = values.to_numpy(zero_copy_only=False)
            assert len(arrived) == math.prod(shape)
            values = allocate(tuple(shape), arrived.dtype)
            values.reshape(-1)[:] = arrived
        reply[field.name] = values
    return reply


def write_metadata(metadata: GraphMetadata) -> bytes:
    return json.dumps(asdict(metadata) | {"version": VERSION}).encode()


def read_metadata(data: bytes) -> GraphMetadata:
    given = json.loads(data)
    if given.pop("version") != VERSION:
        raise HalographError("It runs another release of Halograph. Install the same on both.")
    labels, sets = given["labels"] and Labels(**given["labels"]), Sets.from_json(given["sets"])
    return GraphMetadata(**given | {"labels": labels, "sets": sets})
