"""Puts a first job together, with notes on what was guessed and what to look at."""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from finetune_api import API_VERSION, KIND
from finetune_api.base import MAX_NAME_LENGTH
from finetune_api.what import HUB_DATA, Model, Source
from finetune_worker.commands.starter import settings
from finetune_worker.commands.starter.choice import choose_reading, named_reading, source_for
from finetune_worker.commands.starter.model_traits import (
    DEFAULT_AUDIO_ENCODER,
    DEFAULT_MODEL,
    DEFAULT_PICTURE_MODEL,
    ModelTraits,
    describe_model,
)
from finetune_worker.commands.starter.roles import Reading
from finetune_worker.commands.starter.sampling import sample
from finetune_worker.commands.starter.survey import Survey, survey
from finetune_worker.common.errors import InvalidData
from finetune_worker.data import file_patterns, files
from finetune_worker.data.columns import list_names
from finetune_worker.data.discovery import FoundSource, find_source
from finetune_worker.data.formats import for_method
from finetune_worker.data.sources import no_rows
from finetune_worker.run import identity
from finetune_worker.storage.paths import Inputs

# Messages name this in the place of a field of the job.
_ARGUMENT = "DATA"
# A job takes no more sources.
_MOST_LISTED_FILES = 256


@dataclass(frozen=True)
class Request:
    data: str
    model: str | None = None
    encoding: str = "utf-8"
    prompts: list[str] = field(default_factory=list)
    completion: str | None = None
    # This is False if the job is known to be saved outside the current folder.
    is_saved_here: bool = True


@dataclass(frozen=True)
class Proposal:
    job: dict[str, Any]
    notes: list[str]


def propose(request: Request, cache: Path) -> Proposal:
    inputs = Inputs(str(Path.cwd()), cache)
    whole = find_source(_ARGUMENT, Source(path=request.data, encoding=request.encoding), inputs)
    if not all(file.path.is_file() for file in whole.files):
        raise InvalidData(f"{request.data}: a pipe gives its rows only once. Save them to a file, and name that.")
    whole = _without_runs(whole)
    train, held_out = _split(whole)
    rows = sample(train)
    if request.prompts:
        reading = named_reading(train, rows, request.prompts, request.completion)
    else:
        reading = choose_reading(train, rows)
    model, traits, found = _model_and_survey(request, train, reading, inputs)
    draft = _Draft(reading, found, _guess_notes(reading), traits)
    size = settings.expected_rows(found, sum(file.path.stat().st_size for file in train.files))
    spec = draft.model(model)
    data: dict[str, Any] = {"train": _sources(train, whole, reading)}
    spec["data"] = data
    metrics = settings.metrics_for(found)
    data |= draft.given_held_out(held_out, whole)
    if "eval" not in data and (share := settings.held_out_share(found, size, bool(metrics))):
        data["evalFraction"] = share
    data |= draft.limits() | draft.processor(request)
    for source in (*data["train"], *data.get("eval", ())) if not request.is_saved_here else ():
        source["path"] = _absolute(source["path"])
    spec |= draft.method() | {"lora": {}}
    trained = max(1, round(size * (1 - data.get("evalFraction", 0))))
    spec["training"] = settings.training_for(reading.method, found, trained, traits.is_small, "audioEncoder" in model)
    if metrics and ("eval" in data or "evalFraction" in data):
        spec["evaluation"] = settings.evaluation_for(found, metrics)
    job = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": _job_name(request.data)}, "spec": spec}
    return Proposal(job, draft.notes)


@dataclass
class _Draft:
    """Gives the fields that need a note, and collects the notes."""

    reading: Reading
    survey: Survey
    notes: list[str]
    base: ModelTraits

    def model(self, model: dict[str, Any]) -> dict[str, Any]:
        if (base := self.base).problem:
            self.notes.append(f"The settings assume a chat model, since its files could not be read: {base.problem}")
        lacks = {
            "conversations": self.survey.has_chats and not base.has_template,
            "tool calls": self.survey.has_tools and not base.writes_tools,
            "reasoning": self.survey.has_reasoning and not base.writes_reasoning,
        }
        # The built-in template cannot write a model's own placeholders.
        if (what := next(filter(lacks.get, lacks), None)) and not self.survey.media_kinds & base.media_kinds:
            self.notes.append(f"The model has no chat template for {what}, so the job gives it the built-in one.")
            model["chatTemplateFrom"] = {"builtin": "chatml"}
        if "audio" in self.survey.media_kinds - base.media_kinds and not base.problem:
            self.notes.append("The model takes no sound, so the job joins Whisper's smallest encoder to it.")
            model["audioEncoder"] = {"name": DEFAULT_AUDIO_ENCODER}
        return {"model": model}

    def processor(self, request: Request) -> dict[str, Any]:
        if request.model or "image" not in self.survey.media_kinds:
            return {}
        self.notes.append("Each picture is one tile, which a laptop can afford. For small print, remove processorArgs.")
        return {"processorArgs": {"do_image_splitting": False}}

    def given_held_out(self, held_out: FoundSource | None, whole: FoundSource) -> dict[str, Any]:
        if not held_out:
            return {}
        names = list_names(file.name for file in held_out.files)
        try:
            found = _survey(held_out, self.reading, self.base)
        except InvalidData as problem:
            self.notes.append(f"Left out, as neither for training nor fit to evaluate on: {names}. {problem}")
            return {}
        self.notes.append(f"Held out, because of the name: {names}.")
        self.survey.longest_row = max(self.survey.longest_row, found.longest_row)
        self.survey.invalid += found.invalid
        self.survey.first_invalid = self.survey.first_invalid or found.first_invalid
        share = float(f"{settings.MAX_HELD_OUT / found.rows:.1g}")
        repeat = {"repeat": share} if share < 1 else {}
        return {"eval": [source | repeat for source in _sources(held_out, whole, self.reading)]}

    def limits(self) -> dict[str, Any]:
        found, context = self.survey, self.base.context
        fields: dict[str, Any] = {}
        if found.document_bytes and not found.longest_row:
            fields["maxLength"] = min(settings.DOCUMENT_TOKENS, context)
        if found.longest_row > context:
            fields["overlong"] = "skip"
            self.notes.append(f"A row may have more than {context:,} tokens. Any that is too long is skipped.")
        if found.invalid:
            fields["invalidRows"] = "skip"
            self.notes.append(f"Invalid rows are skipped ({found.invalid:,}). The first is {found.first_invalid}")
        if not found.is_whole:
            fields |= {"overlong": "skip", "invalidRows": "skip"}
            self.notes.append(
                f"Only the first {found.rows:,} rows were looked at, so any later one that is invalid or too long is "
                "skipped. `finetune check` counts them."
            )
        return fields

    def method(self) -> dict[str, Any]:
        if self.reading.method == "kto":
            self.notes.append(
                f"{self.survey.labels[True]:,} answers are rated good and {self.survey.labels[False]:,} bad, so the "
                "model learns to prefer the first kind."
            )
            return {"method": "kto"} | ({"kto": weights} if (weights := settings.label_weights(self.survey)) else {})
        if self.reading.method != "grpo":
            return {} if self.reading.method == "sft" else {"method": self.reading.method}
        self.notes.append(
            "The rows are prompts without answers, so the model learns from a reward. This one is only an example, "
            "which favours short answers: write your own."
        )
        rewards = [{"name": "brevity", "source": settings.EXAMPLE_REWARD}]
        return {"method": "grpo", "grpo": {"generations": 4, "maxNewTokens": 64, "rewards": rewards}}


def _model_and_survey(
    request: Request, train: FoundSource, reading: Reading, inputs: Inputs
) -> tuple[dict[str, Any], ModelTraits, Survey]:
    model = _model_at(request.model or DEFAULT_MODEL)
    traits = describe_model(Model.model_validate(model), inputs)
    found = _survey(train, reading, traits)
    if "image" not in found.media_kinds or traits.problem or found.media_kinds <= traits.media_kinds:
        return model, traits, found
    if len(found.media_kinds) > 1:
        raise InvalidData(f"{request.data}: the rows have pictures and clips. Give --model one that takes both.")
    if request.model:
        problem = f"{request.data}: the rows have pictures, and {request.model} takes none"
        raise InvalidData(f"{problem}. Give --model one such as {DEFAULT_PICTURE_MODEL}, or leave it out.")
    return _model_and_survey(replace(request, model=DEFAULT_PICTURE_MODEL), train, reading, inputs)


def _model_at(name: str) -> dict[str, Any]:
    is_path = "://" in name or name.startswith(("/", ".", "~")) or Path(name).is_dir()
    return {"path": _absolute(name)} if is_path else {"name": name}


def _guess_notes(reading: Reading) -> list[str]:
    guesses = [f"{' and '.join(map(repr, names))} as the {role}" for role, names in reading.roles.items()]
    cure = "If that is wrong, edit data.train, or run `finetune init` with --prompt and --completion."
    return [f"Guessed the columns: {', '.join(guesses)}.", cure] if guesses else []


def _survey(found: FoundSource, reading: Reading, model: ModelTraits) -> Survey:
    source = for_method(source_for(reading, found.source.path, found.source.encoding), reading.method)
    if (result := survey(replace(found, source=source), model.stop_token)).rows:
        return result
    raise InvalidData(result.first_invalid) if result.invalid else no_rows(found)


def _holds_current_folder(path: str) -> bool:
    return "://" not in path and Path.cwd().resolve().is_relative_to(Path(path).expanduser().resolve())


def _without_runs(found: FoundSource) -> FoundSource:
    """Leaves out the files of run folders, from a folder whose files the job will list one by one."""
    runs = [file.path.parent for file in found.files if file.path.name == identity.FILE]
    others = [file for file in found.files if not any(map(file.path.is_relative_to, runs))]
    return replace(found, files=others) if others and _holds_current_folder(found.source.path) else found


def _split(whole: FoundSource) -> tuple[FoundSource, FoundSource | None]:
    """Keeps a folder's files for validation or testing out of training."""
    path = whole.source.path.rstrip("/")
    by_name = {file.name.removeprefix(f"{path}/"): file for file in whole.files}
    splits = file_patterns.splits_by_name(list(by_name))
    held_out = splits.get("validation") or splits.get("test") or []
    train = [name for name in by_name if all(name not in splits.get(split, ()) for split in ("validation", "test"))]
    is_folder = all(name != file.name for name, file in by_name.items()) and not path.startswith(HUB_DATA)
    if not (is_folder and held_out and train) or max(len(train), len(held_out)) > _MOST_LISTED_FILES:
        return whole, None
    return replace(whole, files=[by_name[n] for n in train]), replace(whole, files=[by_name[n] for n in held_out])


def _sources(part: FoundSource, whole: FoundSource, reading: Reading) -> list[dict[str, Any]]:
    paths = [file.name for file in part.files]
    folder = paths[0].rpartition("/")[0]
    # A run that is started here would write files into the folder, which would then count as data.
    if _holds_current_folder(whole.source.path) and len(paths) <= _MOST_LISTED_FILES:
        paths = [path.removeprefix("./") for path in paths]
    elif part is whole:
        paths = [whole.source.path]
    elif len(paths) > 1 and paths == [file.name for file in whole.files if file.name.startswith(f"{folder}/")]:
        paths = [folder]
    sources = (source_for(reading, _as_written(path), whole.source.encoding) for path in paths)
    return [source.model_dump(exclude_defaults=True) for source in sources]


def _as_written(path: str) -> str:
    """A relative path starts from the job file, which may be saved here or beside the data."""
    is_here = not Path(path).is_absolute() and len(Path(path).parts) == 1 and not path.startswith(("~", ".."))
    return str(Path(path)) if is_here else _absolute(path)


def _absolute(path: str) -> str:
    if "://" in path:
        return path
    local = Path(path).expanduser()
    # The last part stays as it is, because a link's own suffix gives the file's type.
    return str(local.resolve() if local.name in ("", "..") else local.parent.resolve() / local.name)


def _job_name(path: str) -> str:
    name = PurePosixPath(_absolute(file_patterns.split_glob(path)[0] or ".") if "*" in path else _absolute(path)).name
    stem = PurePosixPath(name.removesuffix(".gz")).stem if files.type_of(name) else name
    plain = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall(r"[a-z0-9]+", plain))[: MAX_NAME_LENGTH - 4].rstrip("-") or "job"
