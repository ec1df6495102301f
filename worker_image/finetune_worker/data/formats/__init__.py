"""The dataset formats, which turn a row's columns into an `Example`, and the readers of turns that they share.

Each value of `Format` names a module here, which has its required COLUMNS and a `read`. It may also have:

- ALTERNATIVES, which are other sets of columns that would do;
- OTHER_COLUMNS, which it reads too although a source cannot map them;
- `recognises`, if its columns' names are too common to tell by;
- `has_own_shape`, if a row may fit by what its SHAPED_COLUMNS hold.
"""

from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, get_args

from finetune_api.spec import Spec
from finetune_api.what import METHOD_FORMATS, Format, Source
from finetune_worker.common.errors import InvalidData
from finetune_worker.data import column_templates
from finetune_worker.data.columns import (
    ABSENT,
    Columns,
    describe_absence,
    folded,
    list_names,
    look_up,
    prefixes_of,
    quote_name,
)
from finetune_worker.data.formats import (
    caption,
    foreign_columns,
    media_columns,
    preference,
    prompt,
    row_settings,
    task,
    text,
)
from finetune_worker.data.formats.media_columns import Found, MediaColumns
from finetune_worker.data.formats.row_media import RowMedia
from finetune_worker.data.formats.unread_media import UnreadMedia
from finetune_worker.data.media.items import Media
from finetune_worker.data.media.locating import MediaFiles, Reader
from finetune_worker.data.row_size import MAX_ROW_CHARACTERS, TOO_LARGE, LargeRecord
from finetune_worker.data.rows import BadRow, Example, Text
from finetune_worker.data.warnings import DataWarnings

if TYPE_CHECKING:
    from finetune_worker.data.files import DataFile

# An agent's rows have a format that no job names.
_FORMATS: dict[str, ModuleType] = {
    name: import_module(f"{__name__}.{name.replace('-', '_')}")
    for name in (*get_args(Format), "task")
    if name != "auto"
}
_AGENT = "agent"
# What reads the rows decides their format, if it is one of these.
_FIXED_FORMATS = {**METHOD_FORMATS, _AGENT: "task"}


def _column_sets(module: ModuleType) -> tuple[tuple[str, ...], ...]:
    return module.COLUMNS, *getattr(module, "ALTERNATIVES", ())


# These are the columns whose values may be read although no source names them.
KNOWN_COLUMNS = frozenset(
    folded(column).partition(".")[0]
    for module in _FORMATS.values()
    for columns in (*_column_sets(module), getattr(module, "OTHER_COLUMNS", ()), row_settings.COLUMNS)
    for column in columns
).union(foreign_columns.JUDGED)


def reader_of(spec: Spec) -> str:
    """Names what the job's rows are for, as `for_method` takes it: its agent, or else its method."""
    return _AGENT if spec.agent else spec.method


def for_method(source: Source, method: str) -> Source:
    return source.model_copy(update={"format": _FIXED_FORMATS.get(method, source.format)})


def goes_to_functions(source: Source) -> bool:
    """Tells whether the user's own functions get all of a row's columns."""
    return source.format in ("prompt", "task")


def takes_any_columns(source: Source) -> bool:
    return source.format == "task"


class ExampleReader:
    """Reads the rows of one source. Without `files`, the files that they name are neither looked for nor readable."""

    def __init__(self, source: Source, field: str, warnings: DataWarnings, files: MediaFiles | None = None) -> None:
        # The caller keeps this at the file that the rows come from, since their paths start there.
        self.file: DataFile | None = None
        # The pictures and clips of the latest row, which its marks count.
        self.media: list[Media] = []
        self._files = files
        self._source, self._field, self._warnings = source, field, warnings
        self._candidates, self._templates = _candidates(source), column_templates.of(source, field)
        self._in_templates = {name for template in self._templates.values() for name in template.names}
        self._reads_whole_row = any(template.reads_whole_row for template in self._templates.values())
        # A template may test for a column that only some rows have. One that no row has is probably misspelt.
        self._never_seen = self._in_templates - source.columns.keys()
        self._media_columns = MediaColumns(source, self._in_templates)
        self._unseen_media = set(media_columns.names_in_file(source))
        self._unread_media = UnreadMedia(source, warnings)

    def read(self, record: dict[str, Any]) -> Example:
        source, warnings, self.media = self._source, self._warnings, []
        self._unseen_media = {name for name in self._unseen_media if look_up(record, name) is ABSENT}
        self._never_seen = {name for name in self._never_seen if look_up(record, name) is ABSENT}
        rendered = {name: built.render(record, source.columns, warnings) for name, built in self._templates.items()}
        columns = Columns(record, source, rendered, warnings)
        module, example = self._example(columns)
        for column, name in source.columns.items():
            if column not in columns and look_up(record, name) is ABSENT:
                warnings.add(f"the row has {describe_absence(record, name)}", about=f"{self._field} {column}")
        for column in (*source.columns, *source.templates):
            is_ignored_prompt = module is preference and column == "prompt"
            if column not in columns.read and column not in self._in_templates and not is_ignored_prompt:
                warnings.add(
                    f"{self._field} sets the column {column}, which is left out. This format has no such column"
                )
        offered = () if module is text else ("system", "tools")
        if module is not task:
            used = self._used(columns)
            foreign_columns.check(columns, used, offered, goes_to_rewards=module is prompt)
            self._unread_media.check(record, used, [item.kind for item in self.media])
        return _as_passage(example, record) if rendered and isinstance(example, Text) else example

    def finish(self) -> None:
        for name in sorted(self._never_seen):
            self._warnings.add(f"the source has no column {name!r}, which {self._field}.templates names", line=1)
        for name in sorted(self._unseen_media):
            raise InvalidData(f"{self._source.path}: no row has the column {name!r}. Correct {self._field}.columns.")

    def _example(self, columns: Columns) -> tuple[ModuleType, Example]:
        found = None if takes_any_columns(self._source) else self._media_columns.find(columns)
        if self.file and _describes_files(self.file.name) and not goes_to_functions(self._source):
            found = found and found.with_others()
            if not found and self._source.format != "text":
                media_columns.refuse_video(columns)
        module = self._format_of(columns, found)
        if found and module is caption:
            found = found.with_others()
            example = caption.read(columns, found)
        else:
            example = module.read(columns)
        example = row_settings.applied(example, columns)
        if found or columns.slots.references:
            media = RowMedia(columns, found or Found(), self._reader_of)
            example, self.media = media.marked(example), media.items
        if isinstance(columns.record, LargeRecord) and len(repr(example)) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        return module, example

    def _reader_of(self, path: str, name: str) -> Reader:
        def unavailable() -> bytes:
            raise BadRow(f"{name} is a file, which is not looked for here")

        if not self._files:
            return unavailable
        return self._files.reader(path, self.file.name if self.file else self._source.path, name)

    def _format_of(self, columns: Columns, media: Found | None) -> ModuleType:
        source, record, modules = self._source, columns.record, self._candidates.values()
        module = next((module for module in modules if _fits(module, columns)), None)
        # Many datasets also have the whole row as text. Training on that because a column is missing would be a guess.
        others = (other for other in modules if other is not text and not hasattr(other, "recognises"))
        is_guess = module is text and any(column in columns for other in others for column in other.COLUMNS)
        if media and module in (None, text) and caption.fits(columns, media, fits_text=bool(module) and not is_guess):
            return caption
        if module and not is_guess:
            return module
        for name in source.columns.values():
            if look_up(record, name) is ABSENT:
                raise BadRow(f"the row has {describe_absence(record, name)}", advice=f"Correct {self._field}.columns")
        if not (media and (media.ours or media.others)):
            media_columns.refuse_video(columns)
        found = list_names(f"{quote_name(name)}{' (null)' * (value is None)}" for name, value in record.items())
        hint = "`format: text` takes the text alone" if is_guess else "`columns` maps other names"
        hint += caption.hint_for(record, source)
        hint += "; it fits method: dpo" * (source.format == "auto" and _fits(preference, columns))
        raise BadRow(f"the row's columns are {found}, but {describe_required_columns(source)} ({hint})")

    def _used(self, columns: Columns) -> set[str]:
        """Returns the file's columns that went into the example, with those that a dotted name passed through."""
        names = [columns.name_in_file(column) for column in columns.read if column not in self._templates]
        names += [
            *self._source.columns.values(),
            *self._in_templates,
            *(columns.record if self._reads_whole_row else ()),
        ]
        return {prefix for name in map(folded, names) for prefix in (prefixes_of(name) if "." in name else (name,))}


def _describes_files(name: str) -> bool:
    """The Hub's folders of pictures, of clips and of videos describe their files in a table of this name."""
    return name.rpartition("/")[2].lower().startswith("metadata.")


def _fits(module: ModuleType, columns: Columns) -> bool:
    if any(all(map(columns.__contains__, names)) for names in _column_sets(module)):
        return columns.source.format != "auto" or not hasattr(module, "recognises") or module.recognises(columns)
    return hasattr(module, "has_own_shape") and module.has_own_shape(columns)


def _as_passage(example: Text, record: dict[str, Any]) -> Text:
    """A template's text keeps the place in its document of the passage that it was made from."""
    passage = next((value for value in record.values() if isinstance(value, Text)), example)
    return replace(passage, text=example.text)


def columns_matched(names: list[str], source: Source) -> int:
    """Counts the names of a header that the best fitting format would use, or returns 0 if no format fits."""
    present, templates, counts = set(map(folded, names)), column_templates.of(source), [0]
    counts.append(caption.columns_matched(present, source))

    def used_for(column: str) -> set[str] | None:
        template = templates.get(column)
        if template and template.reads_whole_row:
            return present
        wanted = [*template.names] if template else []
        wanted += [source.columns.get(name, name) for name in wanted or ([] if template else [column])]
        found = present.intersection(prefix for name in wanted for prefix in prefixes_of(folded(name)))
        return found if found or not wanted else None

    for module in _candidates(source).values():
        for columns in (*_column_sets(module), getattr(module, "SHAPED_COLUMNS", ())):
            if None not in (used := [used_for(column) for column in columns]):
                counts.append(len(set().union(*filter(None, used))))
    return max(counts)


def describe_missing_columns(names: list[str], source: Source) -> str | None:
    """Says which column a header lacks, of those that the source names. Returns None if it has them all."""
    present = set(map(folded, names))
    in_templates = [name for template in column_templates.of(source).values() for name in template.names]
    for name in (*source.columns.values(), *(name for name in in_templates if name not in source.columns)):
        if present.isdisjoint(prefixes_of(folded(name))):
            return describe_absence(dict.fromkeys(names), name)
    return None


def describe_required_columns(source: Source) -> str:
    def listed(columns: tuple[str, ...]) -> str:
        return " and ".join(repr(source.columns.get(column, column)) for column in columns)

    candidates = _candidates(source).items()
    return "; ".join(f"{name} needs {' or '.join(map(listed, _column_sets(module)))}" for name, module in candidates)


def _candidates(source: Source) -> dict[str, ModuleType]:
    if source.format != "auto":
        return {source.format: _FORMATS[source.format]}
    usual = {name: module for name, module in _FORMATS.items() if name not in _FIXED_FORMATS.values()}
    # Mapping or building a format's columns says which format is meant, whatever else the row holds.
    for given in (source.templates, source.columns):
        if named := {name: module for name, module in usual.items() if not given.keys().isdisjoint(module.COLUMNS)}:
            return named
    return usual
