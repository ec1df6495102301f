"""Finds a model's files, fetching them from the Hub if need be, and fingerprints them."""

import fnmatch
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from finetune_api.what import Model
from finetune_worker import heartbeat
from finetune_worker.errors import HubUnavailable, InvalidModel, JobError, StorageUnavailable, first_line
from finetune_worker.places import Inputs
from finetune_worker.run_folder import parent
from finetune_worker.run_folder.identity import Pins

_SETTINGS = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")
_SAFETENSORS = "model*.safetensors"
_PICKLED = "pytorch_model*.bin"

# Weights of 64 MiB or more are sampled: reading 140 GB at each attempt would cost minutes.
_SAMPLES, _SAMPLE_BYTES = 1024, 2**16


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    # Where they came from: a Hub id with its commit, or the folder or URI.
    source: str
    commit: str | None = None
    adapter: "ModelFiles | None" = None
    chat_template: str | None = None
    trusts_code: bool = False

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        weights = sorted(self.folder.glob(_SAFETENSORS)) or sorted(self.folder.glob(_PICKLED))
        settings = sorted(path for pattern in _SETTINGS for path in self.folder.glob(pattern) if _shapes_training(path))
        for path in (*settings, *weights):
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode())
            with path.open("rb") as file:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
                    heartbeat.beat()
        return digest.hexdigest()


def _shapes_training(path: Path) -> bool:
    return any(word in path.name for word in ("config", "token", "template", "vocab", "merges", ".model"))


def locate(model: Model, inputs: Inputs, pins: Pins | None = None, weights: bool = True) -> ModelFiles:
    """Without `weights`, only the configuration and the tokenizer are fetched or required."""
    if model.name:
        folder = _download(model.name, (pins and pins.model) or model.revision)
        files = ModelFiles(folder, model.name, commit=folder.name)
    else:
        path = parent.model_of(model.from_job, inputs) if model.from_job else str(model.path)
        files = ModelFiles(inputs.folder(path, _needed), inputs.resolve(path))
    field = "name" if model.name else "fromJob" if model.from_job else "path"
    _require_model(files, f"model.{field} {model.name or model.from_job or model.path}")
    return replace(files, chat_template=model.chat_template, trusts_code=model.trust_remote_code)


def _needed(names: list[str]) -> list[str]:
    weights = fnmatch.filter(names, _SAFETENSORS) or fnmatch.filter(names, _PICKLED)
    return [*weights, *(name for pattern in _SETTINGS for name in fnmatch.filter(names, pattern))]


def _require_model(files: ModelFiles, field: str) -> None:
    folder = files.folder
    try:
        names = {path.name for path in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidModel(f"{field}: there is no such folder (looked for {files.source}). Correct the path.") from None
    except PermissionError:
        raise InvalidModel(f"{field}: the workers' user may not read {folder}.") from None
    if "config.json" not in names:
        holds = "a PEFT adapter, not a whole model" if "adapter_config.json" in names else "no config.json"
        raise InvalidModel(f"{field} has {holds}. It needs a model as transformers saves it.")
    if not any(folder.glob(_SAFETENSORS)) and not any(folder.glob(_PICKLED)):
        raise InvalidModel(f"{field} has no weights (model.safetensors). It needs a model as transformers saves it.")


def _download(name: str, revision: str) -> Path:
    def fetch(revision: str, weights: str) -> Path:
        patterns = [*_SETTINGS, weights]
        return Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")))

    try:
        with heartbeat.while_data_moves(f"downloading {name}"):
            folder = fetch(revision, _SAFETENSORS)
            return folder if any(folder.glob(_SAFETENSORS)) else fetch(folder.name, _PICKLED)
    except Exception as error:  # The client's transport errors share no base class.
        raise _download_error(name, revision, error) from None


def _download_error(name: str, revision: str, error: BaseException) -> JobError:
    cause: BaseException | None = error
    while cause:
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if status in (400, 401, 403, 404, 410, 451) or isinstance(cause, HFValidationError):
            return InvalidModel(
                f"model.name {name} (revision {revision}) is not on the Hub, or is private or gated"
                f"{f' (HTTP {status})' if status else ''}. "
                "Check the name, set HF_TOKEN, or use model.path for a folder."
            )
        if isinstance(cause, OfflineModeIsEnabled):
            break
        cause = cause.__cause__
    if cause or (error.__cause__ is None and isinstance(error, FileNotFoundError)):
        return InvalidModel(f"model.name {name} is not in the model cache, and HF_HUB_OFFLINE forbids downloading it.")
    if isinstance(error, OSError) and error.filename:
        return StorageUnavailable(f"The model cache cannot take {name}: {error.strerror} ({error.filename}).")
    return HubUnavailable(f"{name} cannot be downloaded from the Hub now: {first_line(error)}")
