"""Downloads files from the Hugging Face Hub, and says what each of its answers means for a job."""

import glob
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import get_token, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from finetune_worker.common import heartbeat
from finetune_worker.common.errors import HubUnavailable, InvalidModel, JobError, StorageUnavailable, first_line
from finetune_worker.data.hub_refusals import REFUSALS, describe_refusal, has_any_file, refused_file
from finetune_worker.models.small_files import ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG


def download(section: str, name: str, revision: str, patterns: Sequence[str], ignored: Sequence[str] = ()) -> Path:
    """Downloads the files that match `patterns` and not `ignored`. Returns their folder, whose name is the commit.

    Only a pattern that names a subfolder matches files in it. `section` is the part of the spec that errors name.
    """

    def fetch(revision: str, allowed: list[str], *more_ignored: str) -> Path:
        left_out = [*ignored, *more_ignored]
        return Path(str(snapshot_download(name, revision=revision, allow_patterns=allowed, ignore_patterns=left_out)))

    try:
        with heartbeat.while_data_moves(f"downloading {name}"):
            folder = fetch(revision, [pattern for pattern in patterns if "/" not in pattern], "*/*")
            if nested := [pattern for pattern in patterns if "/" in pattern]:
                # The client warns if nothing matches, so it is also asked for the files that it has just fetched.
                fetched = [glob.escape(path.name) for path in folder.glob("*.json")]
                fetch(folder.name, [*nested, *fetched])
            return folder
    except Exception as error:  # The client's transport errors share no base class.
        raise _download_error(section, name, revision, error) from None


def _is_there(name: str, revision: str, refusal: HfHubHTTPError) -> bool:
    # A file is asked for only after the repository has listed it.
    return bool(refused_file(refusal)) or has_any_file(
        name, "model", revision, (CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG)
    )


def _download_error(section: str, name: str, revision: str, error: BaseException) -> JobError:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, GatedRepoError):
            lack = "the account of this HF_TOKEN has no access to it" if get_token() else "HF_TOKEN is not set"
            return InvalidModel(
                f"{section}.name {name} is gated, and {lack}. Accept its terms on the Hub, and give the workers that "
                "account's token as HF_TOKEN (workers.env or workers.envFrom)."
            )
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        if isinstance(cause, HfHubHTTPError) and status in REFUSALS and _is_there(name, revision, cause):
            refusal = describe_refusal(cause, f"use {section}.path for a folder")
            return InvalidModel(f"{section}.name {name} (revision {revision}): {refusal}")
        if status in REFUSALS or isinstance(cause, HFValidationError):
            return InvalidModel(
                f"{section}.name {name} (revision {revision}) is not on the Hub, or is private or gated"
                f"{f' (HTTP {status})' if status else ''}. "
                f"Check the name, set HF_TOKEN, or use {section}.path for a folder."
            )
        if isinstance(cause, OfflineModeIsEnabled):
            break
        cause = cause.__cause__
    if cause or (error.__cause__ is None and isinstance(error, FileNotFoundError)):
        return InvalidModel(
            f"{section}.name {name} is not in the model cache, and HF_HUB_OFFLINE forbids downloading it."
        )
    if isinstance(error, OSError) and error.filename:
        return StorageUnavailable(f"The model cache cannot take {name}: {error.strerror} ({error.filename}).")
    return HubUnavailable(f"{name} cannot be downloaded from the Hub now: {first_line(error)}")
