"""run.json, which says what run a folder holds, and the checks of whether a job is that run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from finetune_api.base import Document
from finetune_api.spec import METHODS, WHAT, Spec
from finetune_worker.common.errors import RunMismatch
from finetune_worker.run import FORMAT_VERSION
from finetune_worker.storage.store import Store

FILE = "run.json"
MODEL_FILES_VERSION = 2
_RESULTS = ("checkpoints", "metrics.jsonl", "model", "merged", "result.json")
_ADVICE = "Give this job another name, or move that folder away."


@dataclass(frozen=True)
class PinnedCommits:
    """What a run's model was resolved to when the run began: the commits of its Hub names, and its files."""

    model: str | None = None
    adapter: str | None = None
    # The text that model.chatTemplateFrom named.
    chat_template: str | dict[str, str] | None = None
    fingerprint: str | None = None
    as_first_release: bool = False


class Identity(Document):
    format_version: int = FORMAT_VERSION
    run_id: str
    spec: dict[str, Any]
    model_commit: str | None = None
    # The model's and the adapter's locations are kept for an export, which has no job file to resolve their paths by.
    model_source: str
    adapter_source: str | None = None
    adapter_commit: str | None = None
    model_fingerprint: str
    # The rules by which the model's files were chosen and fingerprinted. The first release did not record them.
    model_files_version: int = 1
    # The text that model.chatTemplateFrom named, which later attempts and exports do not look up again.
    chat_template: str | dict[str, str] | None = None
    # There is a fingerprint for each of data.train's sources, and then for each of data.eval's.
    data_fingerprints: list[str]
    # The key names the tokenized dataset in data/.
    data_key: str
    # The precision that `auto` chose on a CPU, unless it was fp32. A resume at another size must not choose again.
    cpu_precision: str | None = None

    def commit_for(self, spec: Spec) -> str | None:
        """Returns the commit that the job's model was resolved to, if this run started from that model."""
        recorded = self.spec["model"]
        same = (recorded.get("name"), recorded["revision"]) == (spec.model.name, spec.model.revision)
        return self.model_commit if same else None

    def pins_for(self, spec: Spec) -> PinnedCommits:
        same = self.spec["model"].get("adapter") == (spec.model.adapter and spec.model.adapter.to_dict())
        return PinnedCommits(
            self.commit_for(spec),
            self.adapter_commit if same else None,
            self.chat_template if spec.model.chat_template_from else None,
            self.model_fingerprint,
            as_first_release=self.model_files_version < MODEL_FILES_VERSION,
        )


def defining_fields(spec: Spec) -> dict[str, Any]:
    """Returns the spec's fields that say what is trained, and so define the run. The others may change on a resume."""
    # The settings of the other methods have no effect on this run.
    ignored = set(METHODS) - {spec.method}
    fields = spec.model_dump(mode="json", exclude_none=True, include=set(WHAT) - ignored)
    fields["training"]["learningRate"] = spec.learning_rate
    return fields


def read(store: Store) -> Identity | None:
    if not store.exists(FILE):
        # run.json is looked for again, because a running job may have written it and then its results meanwhile.
        if (found := [name for name in store.names_in("") if name in _RESULTS]) and not store.exists(FILE):
            raise RunMismatch(f"{store.uri()} has {found[0]} but no {FILE}, so it is not this job's. {_ADVICE}")
        return None
    try:
        recorded = json.loads(store.read(FILE))
        if recorded["formatVersion"] > FORMAT_VERSION:
            raise RunMismatch(
                f"{store.uri()} has format version {recorded['formatVersion']}, and this release reads up to "
                f"{FORMAT_VERSION}. Use a newer release."
            )
        return Identity.model_validate(recorded)
    except (ValueError, KeyError, TypeError):
        raise RunMismatch(
            f"{store.uri(FILE)} is damaged, or is not a run's. Restore it. Otherwise: {_ADVICE}"
        ) from None


def record(store: Store, identity: Identity) -> None:
    try:
        store.create(FILE, identity.model_dump_json(indent=2, exclude_none=True).encode())
    except FileExistsError:
        # Rank 0 and a survivor may both get here.
        if (found := read(store)) and found.run_id != identity.run_id:
            raise mismatch(store, ["another job finished its first step there first"]) from None


def mismatch(store: Store, differences: list[str]) -> RunMismatch:
    return RunMismatch(f"{store.uri()} holds a different run: {'; '.join(differences)}. {_ADVICE}")


def spec_differences(identity: Identity, spec: Spec) -> list[str]:
    # The recorded spec is validated again, so that fields that were added since get their defaults.
    recorded = defining_fields(Spec.model_validate(identity.spec))
    return list(_differences("", _without_paths(recorded), _without_paths(defining_fields(spec))))


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    """Removes the fields that say where files are, since files are compared by their fingerprints."""
    fields.pop("storage", None)
    for key in ("name", "revision", "path", "fromJob"):
        fields["model"].pop(key, None)
    if "adapter" in fields["model"]:
        fields["model"]["adapter"] = True
    if "path" in fields["model"].get("chatTemplateFrom", ()):
        fields["model"]["chatTemplateFrom"] = {"path": True}
    for source in (*fields["data"]["train"], *fields["data"]["eval"]):
        for key in ("path", "subset", "split", "revision"):
            source.pop(key, None)
    return fields


def _differences(path: str, there: Any, here: Any) -> Iterator[str]:
    if isinstance(there, list) and isinstance(here, list) and len(there) == len(here):
        there, here = dict(enumerate(there)), dict(enumerate(here))
    if isinstance(there, dict) and isinstance(here, dict):
        for key in {**there, **here}:
            yield from _differences(f"{path}.{key}".lstrip("."), there.get(key), here.get(key))
    elif there != here:
        yield f"{path} is {_describe_value(there)} there and {_describe_value(here)} here"


def _describe_value(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return f"a list of {len(value)}"
    return "absent" if value is None else json.dumps(value, ensure_ascii=False)
