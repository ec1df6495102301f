"""Chooses how to read a source: as a known format if its rows are one, and else by a guess at its columns."""

from collections.abc import Iterator
from dataclasses import replace

from finetune_api.what import Source
from finetune_worker.commands.starter import media_roles, ratings, roles
from finetune_worker.commands.starter.profiles import Profile, profiles_of
from finetune_worker.commands.starter.roles import Reading
from finetune_worker.commands.starter.sampling import Cells
from finetune_worker.commands.starter.survey import example_of
from finetune_worker.common.errors import InvalidData
from finetune_worker.data.columns import describe_absence, folded, list_names, quote_name
from finetune_worker.data.discovery import FoundSource
from finetune_worker.data.formats import ExampleReader, for_method
from finetune_worker.data.media.items import MARK
from finetune_worker.data.rows import BadRow, Completion, Text
from finetune_worker.data.warnings import DataWarnings

# A way of reading fits if it can read this share of the rows. The others may be bad examples that are marked as such.
_LEAST_SHARE = 0.25
_OPTIONS = "Name the columns with --prompt and --completion."


def source_for(reading: Reading, path: str, encoding: str) -> Source:
    fields = {"path": path, "columns": reading.columns, "templates": reading.templates, "encoding": encoding}
    return Source.model_validate(fields | ({"format": "text"} if reading.is_text else {}))


def choose_reading(found: FoundSource, rows: list[Cells]) -> Reading:
    if any(isinstance(value, Text) for value in rows[0].values()):
        return Reading()
    name, profiles, problems = found.source.path, profiles_of(rows), []
    media = media_roles.among(profiles, found)
    for candidate in _candidates(media_roles.without(profiles, media), bool(media)):
        reading = media_roles.with_columns(candidate, media)
        examples, problem = _try(reading, rows)
        # A column `text` may be the prompt of a label, so a guess at that comes before learning it as a document.
        is_document = bool(examples) and isinstance(examples[0], Text) and not reading.is_text
        if len(examples) >= _LEAST_SHARE * len(rows) and not is_document:
            _require_header(name, reading, profiles)
            is_unasked = media and isinstance(examples[0], Completion) and not MARK.sub("", examples[0].prompt)
            is_unasked = is_unasked and not any(each.words == "prompt" for each in profiles)
            return media_roles.with_prompt(reading, media) if is_unasked else _without_defaults(reading)
        if problem and "the row's columns are" not in problem:
            problems.append(problem)
    names = list_names(quote_name(each.name) for each in profiles if not each.is_nested)
    cause = f" The likeliest fail because {problems[0]}." if problems else ""
    raise InvalidData(f"{name}: no columns make rows to train on. It has {names}.{cause} {_OPTIONS}")


def named_reading(found: FoundSource, rows: list[Cells], prompts: list[str], completion: str | None) -> Reading:
    """Reads the columns that the user has named. Prompts without a completion are for grpo."""
    name, profiles = found.source.path, profiles_of(rows)

    def column(wanted: str) -> Profile:
        exact = [each for each in profiles if each.name == wanted]
        if matches := exact or [each for each in profiles if folded(each.name) == folded(wanted)]:
            return matches[0]
        raise InvalidData(f"{name}: most rows have {describe_absence(rows[0], wanted)}. {_OPTIONS}")

    if completion is None:
        return _without_defaults(Reading("grpo", {"prompt": column(prompts[0]).name}))
    media, asked, answer = media_roles.among(profiles, found), list(map(column, prompts)), column(completion)
    # The column of a picture or a clip may be all of the prompt.
    if texts := media_roles.without(asked, media):
        reading = roles.answering(texts, answer, profiles)
    else:
        reading = media_roles.with_prompt(Reading("sft", {"completion": answer.name}), media)
    reading = replace(_without_defaults(reading), roles={})
    if not media and not answer.has_thumbs_up_and_down:
        reading = ratings.with_rating(reading, [each for each in profiles if each not in (*asked, answer)])
    return media_roles.with_columns(reading, media)


def _candidates(profiles: list[Profile], has_media: bool) -> Iterator[Reading]:
    yield Reading("dpo")
    yield from roles.pairs(profiles)
    yield from () if has_media else ratings.readings(profiles)
    yield Reading("sft")
    yield from roles.conversations(profiles, "sft")
    if has_media:
        yield from media_roles.readings(profiles)
        return
    yield from roles.questions_and_answers(profiles)
    yield Reading("grpo")
    yield from roles.conversations(profiles, "grpo")
    yield from roles.single_texts(profiles)


def _try(reading: Reading, rows: list[Cells]) -> tuple[list[object], str]:
    """Returns the examples that a reading makes of the rows, and why it refuses the first that it does."""
    examples: list[object] = []
    try:
        source = for_method(source_for(reading, "sample", "utf-8"), reading.method)
    except ValueError:
        return examples, "a column's name is too long"
    reader, first_problem = ExampleReader(source, "the source", DataWarnings()), ""
    for cells in rows:
        try:
            examples.append(example_of(cells, reader))
        except BadRow as problem:
            first_problem = first_problem or str(problem)
    return examples, first_problem


def _require_header(name: str, reading: Reading, profiles: list[Profile]) -> None:
    """A label that is also its column's name shows a row in the header's place, unless another name is a usual one."""
    if any(each.words in roles.PROMPTS for each in profiles):
        return
    for each in profiles:
        if [each.name] == reading.roles.get("answer") and each.is_label and each.name in each.values:
            raise InvalidData(
                f"{name}: the first line looks like a row, and not like a header. Add a line above it that names the "
                "columns, such as prompt,completion."
            )


def _without_defaults(reading: Reading) -> Reading:
    """A column `text` that is read as the text needs no mapping, and is no guess."""
    return Reading(is_text=True) if reading.is_text and reading.columns == {"text": "text"} else reading
