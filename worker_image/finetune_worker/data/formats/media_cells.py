"""Reads what a cell or a message's part says of a picture or a clip: a path, or the file's bytes in any wrapping."""

import base64
import io
import re
import wave
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np

from finetune_worker.data.columns import as_number, is_empty, normalize_keys
from finetune_worker.data.embedded import structure_or_text
from finetune_worker.data.media.file_kinds import (
    KINDS_BY_SUFFIX,
    NOUNS,
    SIGNATURE_BYTES,
    FileKind,
    kind_by_content,
    kind_by_name,
)
from finetune_worker.data.media.items import MediaKind
from finetune_worker.data.media.slots import Reference
from finetune_worker.data.rows import BadRow

# As in `parts`, these types and keys are compared without their underscores.
PART_KINDS: dict[str, FileKind] = {
    name: kind
    for kind in NOUNS
    for name in (kind, f"{kind}s", f"{kind}url", f"{kind}path", f"{kind}file", f"input{kind}")
}
# Gemini's parts say what they are by a MIME type.
_BY_MIME_TYPE = ("inlinedata", "filedata")
# The first of these keys that has a value gives the file. Beside its bytes, the Hub's `path` is only a name.
_IN_BASE64 = ("bytes", "data", "base64")
_NESTED = (*PART_KINDS, *_BY_MIME_TYPE, "source", "s3location", "path", "url", "uri", "fileuri", "value", "content")
_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/_=\s-]{40,}")
_SUFFIX = "|".join(map(re.escape, KINDS_BY_SUFFIX))
# A table's cell may list several paths. A separator counts only after a suffix, since a name may hold a comma.
_END_OF_PATH = re.compile(rf"({_SUFFIX})[ \t]*[,;|\n]\s*", re.IGNORECASE)
MAX_ITEMS = 2000


def no_video(where: str) -> BadRow:
    return BadRow(f"{where} has a video, and video is not trained", advice="Give some of its frames as pictures")


def of_cell(value: object, kind: MediaKind, where: str) -> list[Reference]:
    """Reads a cell that has one item, a list of them, or none."""
    if not isinstance(value := structure_or_text(value), list):
        is_listed = isinstance(value, str) and not _DATA_URL.match(value)
        value = _END_OF_PATH.sub("\\1\0", value).split("\0") if is_listed and "\0" not in value else [value]
    if len(items := [item for item in value if not is_empty(item)]) > MAX_ITEMS:
        raise BadRow(f"{where} has more than {MAX_ITEMS:,} {NOUNS[kind]}s")
    references = [_reference(kind, _source(structure_or_text(item), where), where) for item in items]
    if not all(reference.source is not None for reference in references):
        raise BadRow(f"{where} has a {NOUNS[kind]} with neither a path nor bytes")
    return references


def kind_of_part(part: Mapping[str, Any]) -> FileKind | None:
    """`part` has keys in lower case and without underscores."""
    if kind := PART_KINDS.get(str(part.get("type")).lower().replace("_", "")):
        return kind
    for key in part.keys() & _BY_MIME_TYPE:
        mime_type = _squeezed(part[key]).get("mimetype") if isinstance(part[key], dict) else None
        return PART_KINDS.get(str(mime_type).lower().partition("/")[0])
    return next((PART_KINDS[key] for key in part if key in PART_KINDS and not is_empty(part[key])), None)


def of_part(part: Mapping[str, Any], kind: FileKind, where: str) -> Reference:
    if kind == "video":
        raise no_video(where)
    if (source := _source(part, where)) is not None:
        return _reference(kind, source, where)
    if "fileid" in part:
        raise BadRow(f"{where} names a file by its id at a provider", advice="Save the file and name its path")
    return Reference(kind, index=index if type(index := part.get("index")) is int else None)


def kind_of_cell(value: object) -> FileKind | None:
    """Tells what a cell holds whose column's name does not say."""
    first = next(iter(value), None) if isinstance(value := structure_or_text(value), list) else value
    try:
        source = _source(first, "")
    except BadRow:
        return None
    return kind_by_content(source) if isinstance(source, bytes) else kind_by_name(source or "")


def _reference(kind: MediaKind, source: str | bytes | None, where: str) -> Reference:
    found = kind_by_name(source) if isinstance(source, str) else None
    # A browser records sound as .webm, which the decoder names.
    if found == "video" and kind == "image":
        raise no_video(where)
    return Reference(kind, source)


def _source(value: object, where: str, depth: int = 0) -> str | bytes | None:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return _of_text(value, where)
    if not isinstance(value, Mapping) or depth > 4:
        raise BadRow(f"{where} should give a picture or a clip as a path, a data: URL or bytes")
    fields = {key: item for key, item in _squeezed(value).items() if not is_empty(item)}
    for item in (fields[key] for key in _IN_BASE64 if key in fields):
        is_encoded = isinstance(item, str) and not _DATA_URL.match(item) and not kind_by_name(item[-20:])
        return _from_base64(str(item), where) if is_encoded else _source(item, where, depth + 1)
    if "array" in fields:
        return _as_wav(fields["array"], fields.get("samplingrate"), where)
    return next((_source(fields[key], where, depth + 1) for key in _NESTED if key in fields), None)


def _of_text(text: str, where: str) -> str | bytes:
    if url := _DATA_URL.match(text):
        header, content = url[1].lower(), text[url.end() :]
        if header.startswith("video/"):
            raise no_video(where)
        return _from_base64(content, where) if header.endswith(";base64") else unquote_to_bytes(content)
    if _BASE64.fullmatch(text):
        start = "".join(text[:100].split()).partition("=")[0].ljust(100, "A")[: SIGNATURE_BYTES * 4 // 3]
        if kind_by_content(_from_base64(start, where)):
            return _from_base64(text, where)
    return text


def _from_base64(text: str, where: str) -> bytes:
    """Takes both alphabets, with or without line breaks and padding."""
    plain = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(plain + "=" * (-len(plain) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise BadRow(f"{where} has a file whose bytes are not valid base64") from None


def _as_wav(array: Any, rate: object, where: str) -> bytes:
    """Stores a clip that the `datasets` library has decoded, which gives several channels one after another."""
    problem = f"{where} should have an array of samples from -1 to 1, and their sampling_rate"
    try:
        samples = np.atleast_2d(np.array(array, dtype=np.float64))
    except (TypeError, ValueError, OverflowError):
        raise BadRow(problem) from None
    # Resampling overshoots a little, while integers' samples would be far out.
    if samples.ndim > 2 or len(samples) > 8 or not (abs(samples) < 2).all() or not 1 <= (as_number(rate) or 0) < 2**24:
        raise BadRow(problem)
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((len(samples), 4, round(as_number(rate) or 0), 0, "NONE", ""))
        file.writeframes((samples.T * 2**31).round().clip(-(2**31), 2**31 - 1).astype(np.int32).tobytes())
    return content.getvalue()


def _squeezed(fields: Mapping[str, Any]) -> dict[str, Any]:
    # The keys of a map in Parquet may be numbers.
    named = {key: value for key, value in fields.items() if isinstance(key, str)}
    return {key.replace("_", ""): value for key, value in normalize_keys(named).items()}
