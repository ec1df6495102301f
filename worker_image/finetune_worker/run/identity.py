"""run.json, which says what run a folder holds, and the checks of whether a job is that run."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from finetune_api.base import Document, digest_of
from finetune_api.methods import METHOD_BLOCKS
from finetune_api.spec import METHODS, WHAT, Spec
from finetune_api.what import Adapter, AudioEncoder, Model
from finetune_worker.common.errors import InvalidParent, RunMismatch
from finetune_worker.run import FORMAT_VERSION
from finetune_worker.run.checksums import verified, with_checksum
from finetune_worker.storage.store import Store

FILE = "run.json"
MODEL_FILES_VERSION = 2
_RESULTS = ("checkpoints", "metrics.jsonl", "model", "merged", "result.json")
_ADVICE = "Give this job another name, or move that folder away."
_LISTED_CHARACTERS = 1000


@dataclass(frozen=True)
class PinnedCommits:
    """What a run's model was resolved to when the run began: the commits of its Hub names, and its files."""

    model: str | None = None
    adapter: str | None = None
    # The text that model.chatTemplateFrom named.
    chat_template: str | dict[str, str] | None = None
    fingerprint: str | None = None
    as_first_release: bool = False
    audio_encoder: str | None = None
    projector_seed: int | None = None


class PinnedModel(Document):
    commit: str | None = None
    fingerprint: str


class Fork(Document):
    """How a run with continueFrom goes on from its parent."""

    # The parent's id and run folder.
    run_id: str
    folder: str
    step: int
    keeps_moments: bool
    # The first epoch began after this step, which is an ancestor's if the rows go on where they stopped.
    rows_start_after: int
    # The reference model is the base model, the weights at the fork, or the weights at an ancestor's fork.
    reference: Literal["base", "start", "inherited"] = "base"
    # A job that repeats its parent's `model` or `data`, but cannot find their files, uses what the parent has used.
    borrows_model: bool = False
    borrows_data: bool = False
    # Whether the parent trained the whole multimodal model. This run then does too, whatever its data has.
    takes_media: bool = False
    # With model.audioEncoder, this is the seed that drew the base model's projector.
    projector_seed: int | None = None


class Identity(Document):
    format_version: int = FORMAT_VERSION
    run_id: str
    spec: dict[str, Any]
    model_commit: str | None = None
    # The model's and the adapter's locations are kept for an export, which has no job file to resolve their paths by.
    model_source: str
    adapter_source: str | None = None
    adapter_commit: str | None = None
    audio_encoder_source: str | None = None
    audio_encoder_commit: str | None = None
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
    # The folder or URI that the spec's relative paths started from. The first release did not record it.
    inputs_root: str | None = None
    code_fingerprint: str | None = None
    fork: Fork | None = None
    # Whether the run trains a whole multimodal model, and not only a language model.
    takes_media: bool = False
    # The frozen models that score the policy, by the field of the spec that names each.
    scoring_models: dict[str, PinnedModel] | None = None

    @property
    def start_step(self) -> int:
        """The run's own steps come after this one."""
        return self.fork.step if self.fork else 0

    @property
    def made_from(self) -> str:
        """A digest of what the run trains. Until the first step has finished, an edit may change it."""
        fork = self.fork and (self.fork.run_id, self.fork.step)
        spec = Spec.model_validate(self.spec).model_dump(mode="json", exclude_defaults=True, exclude={"storage"})
        return digest_of({"spec": spec, "data": self.data_key, "code": self.code_fingerprint, "fork": fork})

    @property
    def is_of_first_release(self) -> bool:
        return self.model_files_version < MODEL_FILES_VERSION and not self.fork

    def with_media(self, data_has_media: bool) -> "Identity":
        """Settles `takes_media`, once the data has been read."""
        inherits = bool(self.fork and self.fork.takes_media)
        takes_media = data_has_media or inherits or "audioEncoder" in self.spec["model"]
        if self.fork and takes_media and not inherits:
            raise InvalidParent(
                f"The data has pictures or sound, but the run in {self.fork.folder} trained on text alone, so its "
                "checkpoint has other tensors. To start from its model, use model.fromJob or model.adapter."
            )
        return self.model_copy(update={"takes_media": takes_media})

    def model_for(self, spec: Spec) -> Model:
        """Returns what names the files of the job's model."""
        return self.resolved(spec.model) if self.fork and self.fork.borrows_model else spec.model

    def resolved(self, model: Model) -> Model:
        """Returns the model with its paths replaced by the places where this run found its files."""
        places: dict[str, object] = {} if model.name else {"from_job": None, "path": self.model_source}
        if model.adapter and model.adapter.path and self.adapter_source:
            places["adapter"] = Adapter(path=self.adapter_source)
        if model.audio_encoder and model.audio_encoder.path and self.audio_encoder_source:
            places["audio_encoder"] = AudioEncoder(path=self.audio_encoder_source)
        return model.model_copy(update=places)

    def commit_for(self, spec: Spec) -> str | None:
        """Returns the commit that the job's model was resolved to, if this run started from that model."""
        recorded = self.spec["model"]
        same = (recorded.get("name"), recorded["revision"]) == (spec.model.name, spec.model.revision)
        return self.model_commit if same else None

    def pins_for(self, spec: Spec) -> PinnedCommits:
        same = self.spec["model"].get("adapter") == (spec.model.adapter and spec.model.adapter.to_dict())
        encoder = spec.model.audio_encoder
        same_encoder = self.spec["model"].get("audioEncoder") == (encoder and encoder.to_dict())
        return PinnedCommits(
            self.commit_for(spec),
            self.adapter_commit if same else None,
            self.chat_template if spec.model.chat_template_from else None,
            self.model_fingerprint,
            as_first_release=self.model_files_version < MODEL_FILES_VERSION,
            audio_encoder=self.audio_encoder_commit if same_encoder else None,
            projector_seed=self.fork.projector_seed if self.fork else None,
        )

    def scoring_pins_for(self, spec: Spec) -> dict[str, PinnedCommits]:
        """A commit holds only for the name and the revision that were resolved to it."""
        pins = {}
        for field, pin in (self.scoring_models or {}).items():
            there, here = Spec.model_validate(self.spec).scoring_models[field], spec.scoring_models.get(field)
            same = here and (there.name, there.revision) == (here.name, here.revision)
            pins[field] = PinnedCommits(pin.commit if same else None, fingerprint=pin.fingerprint)
        return pins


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
        recorded = json.loads(content := store.read(FILE))
        if recorded["formatVersion"] > FORMAT_VERSION:
            raise RunMismatch(
                f"{store.uri()} has format version {recorded['formatVersion']}, and this release reads up to "
                f"{FORMAT_VERSION}. Use a newer release."
            )
        return Identity.model_validate(verified(content, required=False))
    except (ValueError, KeyError, TypeError):
        raise RunMismatch(
            f"{store.uri(FILE)} is damaged, or is not a run's. Restore it. Otherwise: {_ADVICE}"
        ) from None


def record(store: Store, identity: Identity) -> None:
    try:
        store.create(FILE, with_checksum(identity.to_dict()))
    except FileExistsError:
        # Rank 0 and a survivor may both get here.
        if (found := read(store)) and found.run_id != identity.run_id:
            raise mismatch(store, ["another job finished its first step there first"]) from None


def mismatch(store: Store, found: list[str]) -> RunMismatch:
    name = store.uri().rpartition("/")[2]
    way_on = f"To go on from it with changes, use `finetune continue`, or a new job with continueFrom: {{job: {name}}}."
    # A long list of differences must not push the advice out of the status's message.
    listed = textwrap.shorten("; ".join(found), _LISTED_CHARACTERS, placeholder=" and more")
    return RunMismatch(f"{store.uri()} holds a different run: {listed}. {_ADVICE} {way_on}")


def spec_differences(identity: Identity, spec: Spec) -> list[str]:
    # The recorded spec is validated again, so that fields that were added since get their defaults.
    recorded = defining_fields(Spec.model_validate(identity.spec))
    return list(differences("", _without_paths(recorded), _without_paths(defining_fields(spec))))


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    """Removes the fields that say where files are, since files are compared by their fingerprints."""
    fields.pop("storage", None)
    if "continueFrom" in fields:
        fields["continueFrom"] = {"step": fields["continueFrom"].get("step")}
    fields["code"] = {"requirements": fields.get("code", {}).get("requirements", [])}
    for key in ("name", "revision", "path", "fromJob"):
        fields["model"].pop(key, None)
    for key in ("adapter", "audioEncoder"):
        if key in fields["model"]:
            fields["model"][key] = True
    for method, block in METHOD_BLOCKS.items():
        for name in block.scoring_models:
            fields.get(method, {}).pop(name, None)
    if "freeze" in fields["model"]:
        fields["model"]["freeze"] = sorted(set(fields["model"]["freeze"]))
    if "path" in fields["model"].get("chatTemplateFrom", ()):
        fields["model"]["chatTemplateFrom"] = {"path": True}
    for source in (*fields["data"]["train"], *fields["data"]["eval"]):
        for key in ("path", "subset", "split", "revision"):
            source.pop(key, None)
    return fields


def differences(path: str, there: Any, here: Any) -> Iterator[str]:
    if isinstance(there, list) and isinstance(here, list) and len(there) == len(here):
        there, here = dict(enumerate(there)), dict(enumerate(here))
    if isinstance(there, dict) and isinstance(here, dict):
        for key in {**there, **here}:
            yield from differences(f"{path}.{key}".lstrip("."), there.get(key), here.get(key))
    elif there != here:
        yield f"{path} is {_describe_value(there)} there and {_describe_value(here)} here"


def _describe_value(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return f"a list of {len(value)}"
    return "absent" if value is None else json.dumps(value, ensure_ascii=False)
