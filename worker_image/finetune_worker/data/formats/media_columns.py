"""Finds the columns that hold a row's pictures and clips."""

from collections.abc import Collection
from dataclasses import dataclass, field

from finetune_api.what import Source
from finetune_worker.data.columns import ABSENT, Columns, as_number, describe_absence, folded, is_empty, look_up
from finetune_worker.data.formats import media_cells
from finetune_worker.data.media.file_kinds import NOUNS
from finetune_worker.data.media.items import MediaKind
from finetune_worker.data.media.slots import Reference
from finetune_worker.data.rows import BadRow

# These are ours, and a source may map them.
NAMES: dict[str, MediaKind] = {"images": "image", "image": "image", "audios": "audio", "audio": "audio"}
# ms-swift's pairs may show the rejected answer other files.
REJECTED: dict[str, MediaKind] = {"rejected_images": "image", "rejected_audios": "audio"}
# Text also comes with such columns, which then only say where it is from. None leaves the kind to the cell.
OTHER_NAMES: dict[str, MediaKind | None] = {
    **dict.fromkeys(("image_path", "image_paths", "image_file", "image_url", "image_urls", "image_name"), "image"),
    **dict.fromkeys(("img", "img_path", "picture", "photo"), "image"),
    **dict.fromkeys(("audio_path", "audio_paths", "audio_file", "audio_filepath", "audio_url"), "audio"),
    **dict.fromkeys(("wav", "wav_path", "wav_filename"), "audio"),
    **dict.fromkeys(("file_name", "file_names", "filename", "file", "path", "file_path", "filepath")),
}
ALL_NAMES = frozenset({*NAMES, *REJECTED, *OTHER_NAMES})
VIDEO_NAMES = frozenset({"video", "videos", "video_path", "video_file", "video_url"})
# With one of these, a transcript is of a stretch of its file, as in NeMo's manifests.
STARTS = ("offset", "start", "start_time", "begin_time")


@dataclass
class Found:
    """For each kind, the name of a row's column. The column may be empty."""

    ours: dict[MediaKind, str] = field(default_factory=dict)
    # These are under other names, and count only if the row shows that they are meant for the model.
    others: dict[MediaKind, str] = field(default_factory=dict)

    def with_others(self) -> "Found":
        return Found(self.others | self.ours)


class MediaColumns:
    def __init__(self, source: Source, in_templates: Collection[str]) -> None:
        self.mapped = [name for name in NAMES if name in source.columns or name in source.templates]
        # A column that the source has put to another use is text.
        self._unmapped = ALL_NAMES - set(map(folded, (*source.columns.values(), *in_templates, *self.mapped)))

    def find(self, columns: Columns) -> Found | None:
        """Returns None for the usual row of text, which has no such column."""
        names = [name for name in map(folded, columns.record) if name in self._unmapped]
        if not (names or self.mapped):
            return None
        found, mapped_kinds = Found(), {NAMES[name] for name in self.mapped}
        for name in (*self.mapped, *filter(NAMES.__contains__, names)):
            kind = NAMES[name]
            if name not in self.mapped and kind in mapped_kinds:
                columns.read.add(name)
            # A number, or true or false, says something about a picture and is none.
            elif name in self.mapped or is_empty(value := columns.peek(name)) or as_number(value) is None:
                found.ours[kind] = _filled_one(columns, found.ours.get(kind), name)
        for name in filter(OTHER_NAMES.__contains__, names):
            other = OTHER_NAMES[name] or media_cells.kind_of_cell(columns.peek(name))
            if other and other != "video" and other not in found.ours and may_be_file(columns.peek(name)):
                found.others.setdefault(other, name)
        return found if found.ours or found.others or not REJECTED.keys().isdisjoint(names) else None


def refuse_video(columns: Columns) -> None:
    """This is for a row that is plainly about its file. In another, such a path may only say where a text is from."""
    for name in map(folded, columns.record):
        if name in VIDEO_NAMES and may_be_file(columns.peek(name)):
            raise media_cells.no_video(f"the column {name}")
        if name in OTHER_NAMES and media_cells.kind_of_cell(columns.peek(name)) == "video":
            raise media_cells.no_video(f"the column {name}")


def references(columns: Columns, names: dict[MediaKind, str]) -> dict[MediaKind, list[Reference]]:
    given = {
        kind: media_cells.of_cell(columns.get(name), kind, f"the column {columns.name_in_file(name)}")
        for kind, name in names.items()
    }
    for start in STARTS if given.get("audio") else ():
        if as_number(columns.peek(start)):
            columns.warnings.add(f"the column {start} is left out, and the whole clip is heard. Cut the file to fit")
    return given


def of_rejected(columns: Columns) -> dict[MediaKind, list[Reference]]:
    return references(columns, {kind: name for name, kind in REJECTED.items() if not is_empty(columns.peek(name))})


def kinds_among(names: Collection[str], source: Source) -> set[MediaKind]:
    """Returns the kinds for which a table with these columns has one of ours, or the source maps or builds one."""
    return {NAMES[name] for name in (*map(folded, names), *source.columns, *source.templates) if name in NAMES}


def names_in_file(source: Source) -> list[str]:
    return [source.columns[name] for name in NAMES if name in source.columns and name not in source.templates]


def require_mapped(columns: Columns) -> None:
    """Names a misspelt column, which would else show only as a placeholder or a caption that has no file."""
    for name in names_in_file(columns.source):
        if look_up(columns.record, name) is ABSENT:
            raise BadRow(
                f"the row has {describe_absence(columns.record, name)}", advice="Correct the source's `columns`"
            )


def may_be_file(value: object) -> bool:
    return not is_empty(value) and as_number(value) is None


def _filled_one(columns: Columns, first: str | None, second: str) -> str:
    if not first or is_empty(columns.peek(first)):
        return second
    # A prompt's columns go to the rewards, which may make anything of them.
    if is_empty(columns.peek(second)) or columns.source.format == "prompt":
        return first
    kind = NAMES[second]
    if references(columns, {kind: first}) != references(columns, {kind: second}):
        advice = f"Choose one, as with columns: {{{kind}s: {first}}}"
        raise BadRow(f"the columns {first} and {second} have different {NOUNS[kind]}s", advice=advice)
    return first
