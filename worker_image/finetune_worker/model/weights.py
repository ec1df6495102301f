"""Reads any box of a pretrained tensor straight from the model's files, so that a rank loads only what it keeps."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from finetune_worker import heartbeat
from finetune_worker.boxes import Box, Shape
from finetune_worker.errors import InvalidModel
from finetune_worker.model.files import ModelFiles
from finetune_worker.model.settings import loading
from finetune_worker.tensor_file import DTYPES

log = logging.getLogger(__name__)

_READ_ELEMENTS = 2**23


@dataclass(frozen=True)
class Stored:
    """A tensor in the model's files."""

    key: str
    shape: Shape
    dtype: torch.dtype
    # None when transformers had to convert it in memory.
    file: Path | None


@dataclass(frozen=True)
class Piece:
    """Where a stored tensor lies in a tensor of the model. Experts, for one, are stored apart and stacked in memory."""

    stored: Stored
    offsets: Shape

    @property
    def shape(self) -> Shape:
        return (1,) * (len(self.offsets) - len(self.stored.shape)) + self.stored.shape


class PretrainedWeights:
    def __init__(self, files: ModelFiles, model: Any) -> None:
        """`model` only lends its names and shapes, so it may be on the meta device."""
        self._converted: dict[str, Tensor] = {}
        with loading(files, "weights"):
            self.pieces = _find_pieces(model, _read_headers(files.folder)) or self._convert(files, model)

    def fill(self, box: Box) -> None:
        for part in box.split(_READ_ELEMENTS):
            for piece in self.pieces[box.name]:
                if shared := part.overlap(piece.offsets, piece.shape):
                    region = shared[1][len(piece.shape) - len(piece.stored.shape) :]
                    part.view[shared[0]].copy_(self._read(piece.stored, region))
            heartbeat.beat()

    def _read(self, stored: Stored, region: tuple[slice, ...]) -> Tensor:
        if stored.file is None:
            return self._converted[stored.key][region]
        # Opened for each read: pages of a file that stays mapped count against the rank's memory.
        with safe_open(stored.file, "pt") as file:
            return file.get_slice(stored.key)[region] if region else file.get_tensor(stored.key)

    def _convert(self, files: ModelFiles, model: Any) -> dict[str, list[Piece]]:
        with heartbeat.while_data_moves("loading the model"):
            whole, found = AutoModelForCausalLM.from_pretrained(
                files.folder, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
            )
        if bad := sorted([*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])]):
            raise InvalidModel(
                f"The weights of {files.source} do not fit its config.json: {len(bad)} tensors are missing or have "
                f"another shape, such as {bad[0]}."
            )
        log.warning("The weights of %s need converting, so each rank loads all of them in host memory.", files.source)
        self._converted = whole.state_dict()
        tensors = {aliases[0]: self._converted[aliases[0]] for aliases in _aliases(model)}
        return {
            name: [Piece(Stored(name, tuple(tensor.shape), tensor.dtype, None), (0,) * tensor.ndim)]
            for name, tensor in tensors.items()
        }


def _read_headers(folder: Path) -> dict[str, Stored]:
    stored = {}
    single = folder / "model.safetensors"
    for path in [single] if single.exists() else sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                tensor = file.get_slice(key)
                stored[key] = Stored(key, tuple(tensor.get_shape()), DTYPES[tensor.get_dtype()], path)
    return stored


def _aliases(model: Any) -> list[list[str]]:
    """The names of each tensor. Tied weights have several, and the first is the one that we use."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return list(names.values())


def _find_pieces(model: Any, stored: dict[str, Stored]) -> dict[str, list[Piece]] | None:
    """None unless every tensor of the model is made of stored tensors as they are."""
    blanks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.state_dict().items()}
    layouts = _saved_layouts(model, blanks)

    def covering(name: str, layout: dict[str, Tensor]) -> list[Piece] | None:
        pieces = []
        for key, view in layout.items():
            found = stored.get(key) or stored.get(key.removeprefix(f"{model.base_model_prefix}."))
            if not found or found.shape != view.shape:
                return None
            offsets = np.unravel_index(int(view.storage_offset()), blanks[name].shape)
            pieces.append(Piece(found, tuple(map(int, offsets))))
        return pieces if sum(view.numel() for view in layout.values()) == blanks[name].numel() else None

    result = {}
    for aliases in _aliases(model):
        options = (covering(name, layout) for name in aliases for layout in (layouts[name], {name: blanks[name]}))
        if not (pieces := next(filter(None, options), None)):
            return None
        result[aliases[0]] = pieces
    return result


def _saved_layouts(model: Any, blanks: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Has transformers cut up the tensors as it would to save them, and sees which results are boxes of them."""
    with _KeepViews():
        saved = revert_weight_conversion(model, blanks)
    names = {id(blank): name for name, blank in blanks.items()}
    layouts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, view in saved.items():
        whole = view if view._base is None else view._base
        if id(whole) in names and view.stride() == whole.stride()[whole.ndim - view.ndim :]:
            layouts[names[id(whole)]][key] = view
    return layouts


class _KeepViews(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **(kwargs or {}))
