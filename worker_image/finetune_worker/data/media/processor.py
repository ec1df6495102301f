"""Makes tokens and tensors of pictures and clips with the model's own processor, one item at a time."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from finetune_worker.common.errors import InvalidModel, first_line
from finetune_worker.data.media import voxtral
from finetune_worker.data.media.collating import collate
from finetune_worker.data.media.decoding import decode_audio, decode_image
from finetune_worker.data.media.file_kinds import NOUNS
from finetune_worker.data.media.footprint import Footprint, find_spans, key_of, stray_placeholder
from finetune_worker.data.media.items import MediaKind, MediaSpan
from finetune_worker.data.rows import BadRow

# These processors cannot be called with a placeholder and an item, so a function of ours stands in.
_OWN_CALLS = {"VoxtralProcessor": voxtral.process}
_OF_THE_TEXT = ("input_ids", "attention_mask", "labels", "text_replacement_offsets")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_REMEMBERED_SIZES, _USUAL_WINDOW_SECONDS = 512, 30

Decoded = Image.Image | NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class PreparedMedia(Footprint):
    # The processor's tensors for a batch of this item alone, on the host, without those that follow the tokens.
    inputs: dict[str, Tensor]


class MediaProcessor:
    """Any thread may call it. A BadRow about an item starts with the `name` that the item was given."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        self._extractor: Any = getattr(processor, "audio_processor", None) or getattr(
            processor, "feature_extractor", None
        )
        parts: dict[MediaKind, Any] = {"image": getattr(processor, "image_processor", None), "audio": self._extractor}
        # The token that a chat template writes for an item of each kind that the model takes.
        self.placeholders: dict[MediaKind, str] = {
            kind: str(token)
            for kind, part in parts.items()
            if part and (token := getattr(processor, f"{kind}_token", ""))
        }
        self.kinds = frozenset(self.placeholders)
        # The model takes these tokens for the places of media, so they must not occur outside a span.
        self.media_ids = frozenset(self.tokenizer.convert_tokens_to_ids(list(self.placeholders.values()))) | {
            token for kind in self.kinds for token in getattr(processor, f"{kind}_token_ids", ()) if token is not None
        }
        self._control_ids = np.array([*self.tokenizer.added_tokens_decoder, *self.media_ids])
        self._by_size: dict[object, Footprint] = {}
        # For each input that gives every token a type, this has the tokens whose type is not 0.
        self._token_types: dict[str, dict[int, int]] = {}
        self.bos_ids: list[int] = []
        for kind in self.placeholders:
            self._learn(kind)

    def prepare(self, kind: MediaKind, content: bytes, name: str = "") -> PreparedMedia:
        try:
            return self._prepared(kind, key_of(content), self._decoded(kind, content))
        except BadRow as problem:
            raise _about(name or f"the {NOUNS[kind]}", problem) from None

    def measure(self, kind: MediaKind, content: bytes, name: str = "") -> Footprint:
        """Finds the same faults as `prepare`. It is much quicker, since items of one size have the same tokens."""
        try:
            key, decoded = key_of(content), self._decoded(kind, content)
            if (known := self._by_size.get(decoded.size)) is None:
                item = self._prepared(kind, key, decoded)
                if len(self._by_size) >= _REMEMBERED_SIZES:
                    self._by_size = {}
                known = self._by_size[decoded.size] = Footprint(
                    kind, key, item.text, item.ids, item.shapes, item.dtypes
                )
            return replace(known, key=key)
        except BadRow as problem:
            raise _about(name or f"the {NOUNS[kind]}", problem) from None

    def spans(self, ids: NDArray[np.int32], media: Sequence[Footprint]) -> tuple[MediaSpan, ...]:
        """Finds these items in their order, and refuses a media token that belongs to none."""
        spans, is_stray = find_spans(ids, media), np.isin(ids, list(self.media_ids))
        for span in spans:
            is_stray[span.start : span.end] = False
        if is_stray.any():
            raise stray_placeholder(self.tokenizer.convert_ids_to_tokens(int(ids[is_stray.argmax()])))
        return spans

    def model_inputs(self, ids: Tensor, prepared: Sequence[PreparedMedia]) -> dict[str, Tensor]:
        """Returns the model's arguments but the ids and their mask. `prepared` is in the order of the tokens."""
        return collate(item.inputs for item in prepared) | self.token_types(ids)

    def token_types(self, ids: Tensor) -> dict[str, Tensor]:
        """Returns the arguments that tell the tokens of media from those of text, for a model that has any."""
        return {
            name: sum(((ids == token) * type_ for token, type_ in types.items()), start=torch.zeros_like(ids).long())
            for name, types in self._token_types.items()
        }

    def blank(self, kind: MediaKind) -> bytes:
        """Returns a small file of this kind, for a probe or a dummy pass."""
        return _blank(kind)

    def _learn(self, kind: MediaKind) -> None:
        """Tries the processor once, which also has it import what it needs before threads call it."""
        name, advice = f"The model's {type(self.processor).__name__}", "Use a model of another family."
        try:
            text, outputs = self._call(kind, self._decoded(kind, _blank(kind)))
        except BadRow as problem:
            raise InvalidModel(
                f"{name} cannot prepare a {NOUNS[kind]}: {problem.private or problem}. Check data.processorArgs."
            ) from None
        own = self._ids(text)
        ids = outputs["input_ids"][0].tolist() if "input_ids" in outputs else self.tokenizer(text)["input_ids"]
        self.bos_ids = ids[:1] if ids[:1] == [self.tokenizer.bos_token_id] != own[:1] else []
        if ids[len(self.bos_ids) :] != own or any("cross_attention" in output for output in outputs):
            raise InvalidModel(f"{name} does more to a prompt than to fill in a {NOUNS[kind]}'s tokens. {advice}")
        for output in filter(outputs.__contains__, _TOKEN_TYPES):
            if types := {token: type_ for token, type_ in zip(ids, outputs[output][0].tolist(), strict=True) if type_}:
                self._token_types.setdefault(output, {}).update(types)

    def _decoded(self, kind: MediaKind, content: bytes) -> Decoded:
        if kind not in self.kinds:
            raise BadRow(f"cannot be used, since the model takes no {NOUNS[kind]}s", advice="Use a model that does")
        if kind == "image":
            return decode_image(content)
        return decode_audio(content, self._extractor.sampling_rate, self._require_heard_whole)

    def _require_heard_whole(self, seconds: float) -> None:
        rate = self._extractor.sampling_rate
        if round(seconds * rate) > self._window and not self._hears_past_window:
            problem = f"lasts {seconds:,.2f} seconds, and the model's limit is {self._window / rate:g}"
            raise BadRow(problem, advice="Cut it into shorter clips")

    @property
    def _window(self) -> int:
        return getattr(self._extractor, "n_samples", _USUAL_WINDOW_SECONDS * self._extractor.sampling_rate)

    @cached_property
    def _hears_past_window(self) -> bool:
        """Some processors drop the rest of a long clip and say nothing."""
        one, two = (self._call("audio", np.zeros(count * self._window, np.float32))[0] for count in (1, 2))
        return len(two) > len(one)

    def _prepared(self, kind: MediaKind, key: str, decoded: Decoded) -> PreparedMedia:
        text, outputs = self._call(kind, decoded)
        ids = np.array(self._ids(text), dtype=np.int32)
        if self.media_ids.isdisjoint(ids.tolist()):
            raise BadRow(f"is so {'small' if kind == 'image' else 'short'} that the model has no token for it")
        first, last = np.flatnonzero(np.isin(ids, self._control_ids))[[0, -1]]
        inputs = {
            name: value
            for name, value in outputs.items()
            if isinstance(value, Tensor) and name not in (*_OF_THE_TEXT, *_TOKEN_TYPES)
        }
        shapes = {name: list(tensor.shape) for name, tensor in inputs.items()}
        dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in inputs.items()}
        return PreparedMedia(kind, key, text, ids[first : last + 1], shapes, dtypes, inputs)

    def _call(self, kind: MediaKind, decoded: Any) -> tuple[str, dict[str, Any]]:
        """Returns the text that takes the placeholder's place, and all that the processor gives."""
        try:
            # The feature extractors fail on half precision.
            with torch.autocast("cpu", enabled=False):
                if own := _OWN_CALLS.get(type(self.processor).__name__):
                    return own(self.processor, decoded)
                outputs = self.processor(
                    text=[self.placeholders[kind]],
                    **self._arguments(kind, decoded),
                    # Padding is a setting of the tokenizer, which must not change while other threads use it.
                    text_kwargs={"padding": False},
                    return_text_replacement_offsets=True,
                    return_tensors="pt",
                )
                # A processor that does not say what it has written may also change the text around it, as Idefics2's
                # does. `_learn` refuses it.
                replaced = outputs.get("text_replacement_offsets")
                return replaced[0][0]["replacement"] if replaced else "", dict(outputs)
        except MemoryError:
            raise
        except Exception as error:  # Each processor refuses in its own way.
            problem = f"is refused by the model's processor ({type(error).__name__})"
            raise BadRow(problem, private=first_line(error).rstrip(".")) from None

    def _arguments(self, kind: MediaKind, decoded: Decoded) -> dict[str, Any]:
        if kind == "image":
            return {"images": [[decoded]]}
        return {"audio": [decoded], "audio_kwargs": {"sampling_rate": self._extractor.sampling_rate}}

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _about(name: str, problem: BadRow) -> BadRow:
    return BadRow(f"{name} {problem}", problem.private, problem.advice)


@cache
def _blank(kind: MediaKind) -> bytes:
    file = io.BytesIO()
    if kind == "image":
        # A wide picture has the fewest tiles. Grey would be normalised to zeros, which some models take for padding.
        Image.new("RGB", (128, 32), "orange").save(file, "PNG")
    else:
        soundfile.write(file, 0.1 * np.sin(np.arange(4000) / 4), 16_000, format="WAV")
    return file.getvalue()
