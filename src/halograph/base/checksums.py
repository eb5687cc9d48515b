"""Checksums of files, and of the JSON documents that list them."""

import json
import zlib
from pathlib import Path
from typing import Any

KEY = "checksum"


def of_file(path: Path) -> int:
    """Its CRC-32."""
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(2**20):
            checksum = zlib.crc32(data, checksum)
    return checksum


def of_json(value: object) -> int:
    """The CRC-32 of what a reader will get, however the text is laid out."""
    read = json.loads(json.dumps(value, default=str))
    return zlib.crc32(json.dumps(read, sort_keys=True).encode())


def with_checksum(document: dict[str, Any]) -> dict[str, Any]:
    """With a checksum of all its other keys."""
    content = {key: value for key, value in document.items() if key != KEY}
    return content | {KEY: of_json(content)}


def is_intact(document: dict[str, Any]) -> bool:
    """One from before there were checksums counts as intact."""
    return KEY not in document or document[KEY] == with_checksum(document)[KEY]
