"""The checksums of a run folder's files, and JSON documents that carry their own."""

import json
from collections.abc import Iterable
from typing import Any, BinaryIO

import xxhash

from finetune_worker.common import heartbeat
from finetune_worker.storage.store import Store

_KEY = "checksum"
BLOCK_BYTES = 2**24


def checksum(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def checksum_of_file(store: Store, name: str) -> str:
    digest = xxhash.xxh3_64()
    for start in range(0, store.size(name), BLOCK_BYTES):
        digest.update(store.read_range(name, start, BLOCK_BYTES))
        heartbeat.beat()
    return digest.hexdigest()


def write_with_checksum(file: BinaryIO, parts: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for part in parts:
        file.write(part)
        digest.update(part)
    return digest.hexdigest()


def with_checksum(content: dict[str, Any], indent: int | None = 2) -> bytes:
    """Returns the content as JSON, with one more key that holds the checksum of the others."""
    separators = None if indent else (",", ":")
    return json.dumps({**content, _KEY: _content_checksum(content)}, indent=indent, separators=separators).encode()


def verified(data: bytes, required: bool = True) -> dict[str, Any]:
    """Parses what `with_checksum` gave, or raises ValueError. The first release wrote some files without one."""
    if not isinstance(content := json.loads(data), dict):
        raise ValueError("it is not a JSON object")
    if (required or _KEY in content) and content.pop(_KEY, None) != _content_checksum(content):
        raise ValueError("it has the wrong checksum")
    return content


def _content_checksum(content: dict[str, Any]) -> str:
    return checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
