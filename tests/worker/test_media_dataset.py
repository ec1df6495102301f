"""The run folder's copy of the pictures and clips, and what becomes of rows that are invalid or too long."""

import base64
import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest

from finetune_api.what import Source
from finetune_worker.common.errors import InvalidData
from finetune_worker.data.dataset import Dataset, copy_dataset, held_out, verified_summary
from finetune_worker.data.held_out_prompts import read_prompts, write_prompts
from finetune_worker.data.media.footprint import Footprint, key_of
from finetune_worker.data.media.processor import MediaProcessor
from finetune_worker.data.media.readable import without_files
from finetune_worker.data.media.store import MediaStore, file_names, writing_media
from finetune_worker.storage.folder_store import FolderStore
from tests.support.media_reading import MediaReading, text, turns
from tests.support.media_rows import picture_bytes


@pytest.fixture
def read(tmp_path):
    return MediaReading(tmp_path)


@pytest.fixture
def llava(tiny_media_model):
    return tiny_media_model("llava")


def test_each_file_is_kept_once_and_only_if_a_row_that_is_kept_has_it(read, llava):
    rows = [
        turns([read.picture(0), read.picture(1)], "a"),
        turns([read.file("copy.png", picture_bytes(0))], "b", [read.picture(2), text("Nothing answers this.")]),
        turns([read.picture(3)], "far too long " * 9),
    ]
    dataset = read(llava, rows, maxLength=60, overlong="skip", train=[{"path": "train.jsonl", "repeat": 2}])
    media, kept = read.summary.media, [picture_bytes(0), picture_bytes(1)]
    assert (media.count, len(dataset.media)) == (2, 2)
    assert 0 < media.file_size - sum(map(len, kept)) < 500
    assert (media.spans, media.tokens, media.kinds) == (6, 24, ["image"])
    assert media.sequence_values == 2 * 3 * 16 * 16
    assert media.largest["image"].shapes == {"pixel_values": [1, 3, 16, 16]}
    assert [pickle.loads(pickle.dumps(dataset.media)).read(key_of(content)) for content in kept] == kept
    with pytest.raises(KeyError):
        dataset.media.read(key_of(picture_bytes(2)))


def test_the_store_finds_every_file_among_many(tmp_path):
    draw, store = random.Random(0), FolderStore(tmp_path)
    contents = [draw.randbytes(draw.randint(1, 9)) for _ in range(5000)]
    items = [Footprint("image", key_of(each), each.hex(), np.array(list(each), np.int32), {}, {}) for each in contents]
    with writing_media(store, "key") as writer:
        new = list(map(writer.add, items, contents))
    found = MediaStore(store, "key")
    assert sum(new) == len(found) == len(set(contents)) < len(contents)
    assert [found.read(key_of(content)) for content in contents] == contents
    stored = [found.footprint(item.key) for item in items]
    assert [(each.text, each.ids.tolist()) for each in stored] == [(each.hex(), list(each)) for each in contents]
    for absent in ("0" * 32, "f" * 32):
        with pytest.raises(KeyError):
            found.read(absent)


@pytest.mark.matrix
def test_ten_times_the_media_take_no_more_memory(read, llava):
    def peak(count):
        # Decoders ignore what follows a picture's end.
        parts = [read.file(f"{n}.png", picture_bytes(0) + os.urandom(200_000)) for n in range(count)]
        tracemalloc.start()
        try:
            assert len(read(llava, [turns([part], "a") for part in parts]).media) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Holding them all would take 54 MB more.
    assert -peak(30) + peak(300) < 8e6


def test_the_files_of_a_row_that_is_too_large_to_hold_are_stored_all_the_same(read, llava):
    contents = [picture_bytes(0) + bytes(2**21), picture_bytes(1)]
    parts = [read.file(f"{number}.png", content) for number, content in enumerate(contents)]
    ((sequence,),) = dataset = read(llava, [turns([parts[0], *parts[1:] * 40], "a")])
    assert [dataset.media.read(span.key) for span in sequence.media[:2]] == contents


def test_the_first_bad_row_is_named_and_the_others_are_counted_though_later_ones_are_read_ahead(read, llava, caplog):
    broken = read.file("broken.png", picture_bytes(0)[:60])
    rows = [turns([read.picture(number)], str(number)) for number in range(20)]
    rows[3], rows[4] = turns([read.picture(0), broken], "3"), turns([{"type": "image", "path": "gone.png"}], "4")
    rows[9], rows[10] = turns("Only text", "9"), {"no": "format"}
    with pytest.raises(InvalidData, match=r"^train.jsonl, line 4: picture 2 is damaged or cut short\.") as refusal:
        read(llava, rows)
    assert "broken.png" in caplog.text
    assert "broken.png" not in str(refusal.value)
    assert read.store.names_in("data") == []
    shown = read.shown(read(llava, rows, invalidRows="skip"))
    assert [int(row.rpartition("[")[2].partition("<")[0]) for row in shown] == [0, 1, 2, 5, 6, 7, 8, 9, *range(11, 20)]
    assert read.summary.counts.skipped == 3


def test_truncation_never_cuts_through_a_pictures_tokens(read, tiny_media_model):
    folder, row = tiny_media_model("qwen3_vl"), turns([read.picture(3)], "a", [read.picture(7)], "bc")
    ((whole,),) = read(folder, [row])
    first, second = whole.media
    first_answer_end = int(np.flatnonzero(whole.supervised[: second.start])[-1]) + 1
    for limit in (second.start - 1, second.start, second.start + 1, second.end, second.end + 1, len(whole) - 1):
        ((cut,),) = dataset = read(folder, [row], maxLength=limit, overlong="truncate")
        is_in_span = second.start <= limit <= second.end
        assert cut.ids.tolist() == whole.ids[: first_answer_end if is_in_span else limit].tolist()
        assert cut.media == whole.media[: 1 + (limit > second.end)]
        assert len(dataset.media) == len(cut.media)
    with pytest.raises(InvalidData, match=r"tokens, 8 of them for its media, .* No supervised token is within that"):
        read(folder, [row], maxLength=first.end - 1, overlong="truncate")


def test_rows_that_differ_only_in_their_pictures_are_different_rows(read, llava):
    rows = [turns([read.picture(number)], "same") for number in range(20)]
    read(llava, rows[:10], held_out=rows[10:])
    assert read.summary.warnings == []
    read(llava, rows[:10], held_out=[turns([read.file("copy.png", picture_bytes(4))], "same")])
    assert "eval.jsonl, line 1, which equals train.jsonl, line 5" in read.summary.warnings[0]
    read(llava, rows, evalFraction=0.25)
    assert read.summary.counts.eval_rows == 5


def test_a_pair_may_differ_only_in_its_pictures(read, llava):
    paths = [read.picture(number)["path"] for number in range(2)]
    row = {"prompt": "<image>?", "chosen": "a", "rejected": "a", "images": paths[:1], "rejected_images": paths[1:]}
    (pair,) = read(llava, [row], method="dpo")
    assert [sequence.media[0].key for sequence in pair] == [key_of(picture_bytes(number)) for number in range(2)]
    assert read.summary.warnings == []


@pytest.mark.parametrize("file", [0, 1])
def test_damage_to_the_media_is_found_and_a_copy_has_them_too(read, llava, tmp_path, file):
    read(llava, [turns([read.picture(0)], "a")], held_out=[turns([read.picture(1)], "b")])
    copy_dataset(read.store, read.key, read.summary, copy := FolderStore(tmp_path / "copy"), "other")
    path = read.store.local_path(file_names(read.key)[file])
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert verified_summary(read.store, read.key) is None
    assert verified_summary(copy, "other") == read.summary
    ((sequence,),) = held_out(copy, "other", read.summary)
    assert Dataset(copy, "other").media.read(sequence.media[0].key) == picture_bytes(1)


def test_a_held_out_caption_keeps_its_path_and_not_a_file_in_base64(read, llava):
    cells = [read.picture(1)["path"], base64.b64encode(picture_bytes(2) + bytes(1000)).decode()]
    read(llava, [turns("Hi", "Ho")], held_out=[{"image": cell, "caption": "Dots"} for cell in cells])
    assert [(each.prompt, each.expected, each.columns["image"]) for each in read.prompts()] == [
        ("<image>", "Dots", cells[0]),
        ("<image>", "Dots", None),
    ]


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_the_held_out_prompts_are_made_without_decoding_the_stored_files_again(
    read, tiny_media_model, monkeypatch, family
):
    broken = read.file("broken.png", picture_bytes(0)[:60])
    rows = [turns([broken], "x"), *(turns([read.picture(number), text("What?")], "Dots") for number in range(8))]
    read(tiny_media_model(family), rows, evalFraction=0.5, invalidRows="skip")
    measured, measure = [], MediaProcessor.measure
    monkeypatch.setattr(MediaProcessor, "measure", lambda *given: measured.append(given[2]) or measure(*given))
    assert [(each.ids + each.expected_ids, each.media) for each in read.prompts()] == [
        (sequence.ids.tolist(), sequence.media) for (sequence,) in held_out(read.store, read.key, read.summary)
    ]
    assert measured == [picture_bytes(0)[:60]]


def test_a_held_out_row_whose_last_picture_is_cut_off_is_named_for_that_and_not_as_changed(read, llava):
    row = turns([read.picture(0)], "a", [text("far too long " * 9), read.picture(1)], "b")
    read(llava, [turns("Hi", "Ho")], held_out=[row], maxLength=60, overlong="truncate")
    with pytest.raises(
        InvalidData, match=r"^eval.jsonl, line 1: truncation cuts off a picture .* Raise data.maxLength"
    ):
        read.prompts()


def test_no_form_of_a_file_inside_a_row_stays_in_its_columns():
    inside, source = base64.b64encode(picture_bytes(2) + bytes(1000)).decode(), Source(path="rows.jsonl")

    def row(file, samples):
        parts = [{"type": "image", "base64": file}, {"image": {"source": {"bytes": file}}}]
        return {"messages": [{"content": parts, "images": [file]}], "audio": {"array": samples}, "array": [1, 2]}

    assert without_files(row(inside, [0.5] * 9), source) == row(None, None)


def test_a_held_out_prompt_has_its_spans_and_none_of_the_files_bytes(read, tiny_media_model):
    url = f"data:image/png;base64,{base64.b64encode(picture_bytes(1)).decode()}"
    row = turns([{"type": "image_url", "image_url": {"url": url}}, text("What?")], "Dots") | {"id": 7}
    read(tiny_media_model("gemma3"), [turns("Hi", "Ho")], held_out=[row, turns("Hi", "Ha")])
    write_prompts(read.store, read.key, read.prompts())
    seen, plain = read_prompts(read.store, read.key)
    ((sequence,), _) = held_out(read.store, read.key, read.summary)
    assert (seen.ids + seen.expected_ids, seen.media, plain.media) == (sequence.ids.tolist(), sequence.media, ())
    assert (seen.prompt, seen.expected) == ([{"role": "user", "content": "<image>What?"}], "Dots")
    assert seen.columns["id"] == 7
    assert "base64" not in str(seen.columns)
