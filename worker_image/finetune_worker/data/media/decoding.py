"""Decodes pictures and clips as cameras and recorders write them. The limits are checked from a file's header.

A BadRow from here says what is wrong in words that follow the item's name, such as "is empty".
"""

import io
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from finetune_worker.data.media import signatures
from finetune_worker.data.media.items import MediaKind
from finetune_worker.data.rows import BadRow

MAX_PIXELS = 70_000_000
# Many processors scale the shorter side up to a fixed length, which makes a thin strip huge.
MAX_ASPECT_RATIO = 200
MAX_SECONDS = 600
# This counts all channels. It is ten minutes of stereo at 96 kHz.
MAX_SAMPLES = 120_000_000

# Pillow has many more, of which some are rarely tested and one runs Ghostscript.
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_REPLACE, _SHRINK, _CUT = "Replace the file", "Scale it down", "Cut it into shorter clips"
# libsndfile gives this length to a file whose header has none.
_UNKNOWN_FRAMES = 2**63 - 1
# A recorder that writes to a stream puts a size of about 2 or 4 GiB in a WAV file's header, and never corrects it.
_STREAMED_BYTES = 0x7FFF0000


def size_of(kind: MediaKind, content: bytes) -> dict[str, float]:
    """Returns the width and height of an upright picture, or the seconds of a clip. The file has to be valid."""
    if kind == "image":
        return dict(zip(("width", "height"), decode_image(content).size, strict=True))
    return {"seconds": round(soundfile.info(io.BytesIO(content)).duration, 3)}


def decode_image(content: bytes) -> Image.Image:
    """Returns the picture upright, in RGB, and on white where it is transparent. Of several frames it is the first."""
    with _decoding_picture(content):
        image: Image.Image = Image.open(io.BytesIO(content), formats=_PICTURE_FORMATS)
        _require_picture_within_limits(*image.size)
        image.load()
        # Pillow turns the picture first, and only then may stumble over another tag. Viewers show such a file too.
        with suppress(ValueError, TypeError, SyntaxError, struct.error):
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)


@contextmanager
def _decoding_picture(content: bytes) -> Iterator[None]:
    try:
        yield
    except (BadRow, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadRow(f"has more than the limit of {MAX_PIXELS:,} pixels", advice=_SHRINK) from None
    except Exception as error:  # Each of Pillow's decoders raises a kind of its own.
        if signatures.is_clip(content):
            raise BadRow("is sound, and not a picture") from None
        if isinstance(error, UnidentifiedImageError) and not signatures.is_picture(content):
            raise _unknown(content, "JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF") from None
        raise _damaged(str(error)) from None


def _require_picture_within_limits(width: int, height: int) -> None:
    size = f"has {width:,} by {height:,} pixels"
    if width * height > MAX_PIXELS:
        raise BadRow(f"{size}, and the limit is {MAX_PIXELS:,} in all", advice=_SHRINK)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadRow(f"{size}, and the limit for one side is {MAX_ASPECT_RATIO} times the other", advice="Crop it")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        # Dropping the alpha channel would show the colours under it, which as a rule are black, like the drawing.
        see_through, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(see_through, mask=see_through)
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep greys, all but the darkest of which Pillow would clip to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    brightest = float(values.max())
    # Only 16 bits have a fixed range. Any other picture gets the smallest usual range that holds it.
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535, brightest)
    white = next(each for each in ranges if brightest <= each)
    return Image.fromarray((values.clip(min=0) * (255 / white)).round().astype(np.uint8))


def decode_audio(
    content: bytes, rate: int, require_seconds: Callable[[float], None] = lambda _: None
) -> NDArray[np.float32]:
    """Returns the mean of the clip's channels, at `rate` samples a second. `require_seconds` may refuse its length."""
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            if _has_exact_length(file, content):
                require_seconds(file.frames / file.samplerate)
            _require_clip_within_limits(file)
            # One read takes all, since soundfile seeks after each, which leaves clicks in an MP3.
            samples, own_rate = file.read(file.frames, dtype="float32", always_2d=True), file.samplerate
            _require_whole(file, len(samples), content)
            require_seconds(len(samples) / own_rate)
    except soundfile.SoundFileError as error:
        if signatures.is_picture(content):
            raise BadRow("is a picture, and not sound") from None
        if signatures.is_clip(content) and not signatures.other_format(content):
            raise _damaged(str(error)) from None
        raise _unknown(content, "WAV, FLAC, MP3 or OGG") from None
    mono = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
    if not np.isfinite(mono).all():
        raise BadRow("has samples that are not finite numbers", advice=_REPLACE)
    if not len(mono := mono if own_rate == rate else soxr.resample(mono, own_rate, rate)):
        raise BadRow("has no sound in it", advice=_REPLACE)
    return mono


def _has_exact_length(file: soundfile.SoundFile, content: bytes) -> bool:
    # Without one of these tags, an MP3's length is only an estimate.
    is_estimate = file.format == "MP3" and not re.search(rb"\0{8}(Xing|Info)\0\0\0", content[: 2**20])
    return file.frames != _UNKNOWN_FRAMES and not is_estimate


def _require_clip_within_limits(file: soundfile.SoundFile) -> None:
    if file.frames == _UNKNOWN_FRAMES:
        raise BadRow("does not say how long it is, as when a recording is cut short", advice="Encode it again")
    if (seconds := file.frames / file.samplerate) > MAX_SECONDS:
        raise BadRow(f"lasts {seconds:,.1f} seconds, and the limit is {MAX_SECONDS}", advice=_CUT)
    if (samples := file.frames * file.channels) > MAX_SAMPLES:
        problem = f"has {samples:,} samples in its {file.channels} channels, and the limit is {MAX_SAMPLES:,}"
        raise BadRow(problem, advice="Save it in mono, or at a lower rate")


def _require_whole(file: soundfile.SoundFile, frames: int, content: bytes) -> None:
    """libsndfile reads what is left of a file that was cut short, and its transcript would teach unspoken words."""
    sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
    if (
        (sizes and int(sizes[2]) < 0.99 * int(sizes[1]) and int(sizes[1]) < _STREAMED_BYTES)
        or (frames < 0.9 * file.frames and _has_exact_length(file, content))
        or (file.format == "OGG" and not _ends_with_whole_page(content))
    ):
        raise _damaged()


def _ends_with_whole_page(ogg: bytes) -> bool:
    """A page has a header of 27 bytes, whose last counts its segments, then their sizes, and then the segments."""
    header = ogg.rfind(b"OggS\0") + 27
    table = header + ogg[header - 1] if header <= len(ogg) else header
    return table + sum(ogg[header:table]) <= len(ogg)


def _damaged(details: str = "") -> BadRow:
    return BadRow("is damaged or cut short", private=details, advice=_REPLACE)


def _unknown(content: bytes, formats: str) -> BadRow:
    if not content:
        return BadRow("is an empty file", advice=_REPLACE)
    what, advice = signatures.other_format(content) or (f"is damaged, or is not a {formats} file", _REPLACE)
    return BadRow(what, advice=advice)
