"""Pictures and clips are read from rows in the forms that other trainers, providers and the Hub have."""

import base64
import io
import json
import random

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.parquet import write_table

from finetune_api.what import Source
from finetune_worker.common.errors import InvalidData
from finetune_worker.data import row_size
from finetune_worker.data.decoders.process import Decoder
from finetune_worker.data.files import parquet, records, table
from finetune_worker.data.formats import ExampleReader
from finetune_worker.data.media.items import MARK, mark
from finetune_worker.data.rows import BadRow
from finetune_worker.data.warnings import DataWarnings
from finetune_worker.storage.paths import Inputs
from tests.support.marked_rows import BARK, CAT, DOG, FILES, WRITERS, encoded, put, read_source
from tests.support.workbooks import workbook

ASK = {"type": "text", "text": "What?"}
CAT_URL = f"data:image/png;base64,{encoded(CAT)}"


@pytest.fixture(scope="module")
def decoder():
    with Decoder() as shared:
        yield shared


@pytest.fixture
def read(tmp_path, decoder):
    put(tmp_path / "data", FILES)

    def read(*rows, name="rows.jsonl", content=None, **source):
        put(tmp_path / "data", {name: content or WRITERS[name.rpartition(".")[2]](list(rows))})
        found = read_source(
            Inputs(str(tmp_path), tmp_path),
            warnings=(warnings := DataWarnings()),
            decoder=decoder,
            path=f"data/{name}",
            **source,
        )
        read.warnings = warnings.messages()
        return found

    return read


def chat(*contents, **columns):
    roles = ("user", "assistant") * len(contents)
    return {
        "messages": [{"role": role, "content": each} for role, each in zip(roles, contents, strict=False)],
        **columns,
    }


def reader(**source):
    return ExampleReader(Source(path="a", **source), "data.train.0", DataWarnings())


PICTURE_PARTS = {
    **{f"transformers' {key}": {"type": "image", key: "img/cat.png"} for key in ("path", "image", "url")},
    "transformers' base64": {"type": "image", "base64": encoded(CAT)},
    "Qwen": {"image": "img/cat.png"},
    "torchtune": {"type": "image", "content": "img/cat.png"},
    "LLaMA-Factory": {"type": "image_url", "value": "img/cat.png"},
    "OpenAI": {"type": "image_url", "image_url": {"url": CAT_URL, "detail": "low"}},
    "OpenAI with a path": {"type": "image_url", "image_url": {"url": "./img/cat.png"}},
    "Mistral": {"type": "image_url", "image_url": CAT_URL},
    "Responses": {"type": "input_image", "image_url": CAT_URL, "file_id": None},
    "Anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(CAT)}},
    "Bedrock": {"image": {"format": "png", "source": {"bytes": encoded(CAT)}}},
    "Gemini": {"inlineData": {"mimeType": "image/png", "data": base64.urlsafe_b64encode(CAT).decode().rstrip("=")}},
    "Gemini with a path": {"file_data": {"mime_type": "image/png", "file_uri": "img/cat.png"}},
    "wrapped base64": {"Type": "Image", "Image": base64.encodebytes(CAT).decode()},
}
CLIP_PARTS = {
    **{f"transformers' {key}": {"type": "audio", key: "bark.wav"} for key in ("path", "audio", "url", "audio_url")},
    "OpenAI": {"type": "input_audio", "input_audio": {"data": encoded(BARK), "format": "wav"}},
    "vLLM": {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{encoded(BARK)}"}},
    "Gemini": {"inline_data": {"mime_type": "audio/wav", "data": encoded(BARK)}},
}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv"])
@pytest.mark.parametrize(("parts", "label"), [(PICTURE_PARTS, "(cat)"), (CLIP_PARTS, "(bark)")], ids=["image", "audio"])
def test_a_part_is_read_as_any_provider_writes_it(read, parts, label, name):
    found = read(*(chat([part, ASK], "That.") for part in parts.values()), name=name)
    assert dict(zip(parts, found, strict=True)) == dict.fromkeys(parts, f"{label}What? | That.")
    assert read.warnings == []


BOTH = ["img/cat.png", "img/dog.jpg"]
SAID = [{"from": "human", "value": "<image> or <image>?"}, {"from": "gpt", "value": "Both."}]
BLANK, OR, END = {"type": "image"}, {"type": "text", "text": " or "}, {"type": "text", "text": "?"}
TWO_PICTURES = {
    "ms-swift": chat("<image> or <image>?", "Both.", images=BOTH),
    "LLaMA-Factory": {"conversations": SAID, "images": BOTH},
    "LLaVA": {"conversations": SAID, "image": BOTH, "id": "7"},
    "Alpaca": {"instruction": "<image> or <image>?", "input": "", "output": "Both.", "images": BOTH},
    "TRL": chat([BLANK, OR, BLANK, END], "Both.", images=BOTH),
    "by index": chat([BLANK | {"index": 1}, OR, BLANK | {"index": 0}, END], "Both.", images=BOTH[::-1]),
    "own and the column's": chat([BLANK | {"path": BOTH[0]}, OR, BLANK, END], "Both.", images=BOTH[1:]),
    "repeated": chat([BLANK | {"path": BOTH[0]}, OR, BLANK | {"path": BOTH[1]}, END], "Both.", images=BOTH),
    "Ollama": {
        "messages": [
            {"role": "user", "content": "<image> or <image>?", "images": [encoded(CAT), encoded(DOG)]},
            {"role": "assistant", "content": "Both."},
        ]
    },
    **{
        f"the cell {cell!r}": {"prompt": "<image> or <image>?", "completion": "Both.", "Images": cell}
        for cell in (
            json.dumps(BOTH),
            *(separator.join(BOTH) for separator in (";", ", ", " | ", "\n")),
            [" img\\cat.png", ".\\img\\..\\img\\dog.jpg "],
            [{"bytes": None, "path": path} for path in BOTH],
        )
    },
}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
@pytest.mark.parametrize("form", TWO_PICTURES)
def test_placeholders_take_a_columns_pictures_in_order(read, form, name):
    assert (read(TWO_PICTURES[form], name=name), read.warnings) == (["(cat) or (dog)? | Both."], [])


def test_pictures_and_clips_are_counted_apart_across_turns(read):
    row = chat("<audio> of <image>?", "No.", "<image>, <image>?", "Yes.", images=[*BOTH, BOTH[1]], audios=["bark.wav"])
    assert read(row) == ["(bark) of (cat)? | No. | (dog), (dog)? | Yes."]
    (examples := reader()).read(row)
    assert [item.name for item in examples.media] == ["clip 1", "picture 1", "picture 2", "picture 3"]


def test_without_placeholders_the_files_come_before_the_first_question(read):
    rows = (
        {"prompt": "What?", "completion": "That.", "audio": "bark.wav", "images": BOTH},
        chat("What?", "That.", "Sure?", "Yes.", image=BOTH[0]),
    )
    assert read(*rows) == ["(cat)(dog)(bark)What? | That.", "(cat)What? | That. | Sure? | Yes."]


def test_a_tools_result_may_have_a_picture(read):
    call = [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]
    result = [{"type": "tool_result", "tool_use_id": "1", "content": [PICTURE_PARTS["Anthropic"]]}]
    assert read(chat("Look.", call, result, "A cat.")) == ["Look. |  | (cat) | A cat."]


def test_a_row_without_such_a_column_keeps_its_placeholders_and_noncharacters_as_text(read):
    assert read(chat(f"Is <image> SVG? {mark(0)}", "Yes.")) == [f"Is <image> SVG? {mark(0)} | Yes."]
    row = chat("<image>Is <audio> HTML?", "Yes, unlike <image>.", images=BOTH[:1])
    assert read(row) == ["(cat)Is <audio> HTML? | Yes, unlike <image>."]


TABLES = [
    ("a.csv", {"image": "img/cat.png", "caption": "So."}, {}, "(cat) | So."),
    ("a.csv", {"Audio": "bark.wav", "Text": "So."}, {}, "(bark) | So."),
    ("a.csv", {"path": "bark.wav", "sentence": "So.", "age": "30"}, {}, "(bark) | So."),
    ("a.csv", {"image_path": "img/cat.png", "prompt": "Hm?", "caption": "So."}, {}, "(cat)Hm? | So."),
    ("a.csv", {"image_path": "img/cat.png", "prompt": "Hm<image>?", "completion": "So."}, {}, "Hm(cat)? | So."),
    ("metadata.csv", {"file_name": "img/cat.png", "text": "So."}, {}, "(cat) | So."),
    ("metadata.jsonl", {"file_name": "bark.wav", "prompt": "Hm?", "completion": "So."}, {}, "(bark)Hm? | So."),
    (
        "a.csv",
        {"foto": "img/cat.png", "titel": "So."},
        {"columns": {"images": "foto", "completion": "titel"}},
        "(cat) | So.",
    ),
    (
        "a.csv",
        {"a": "bark.wav", "b": "So."},
        {"columns": {"audio": "a", "text": "b"}, "templates": {"prompt": "Say."}},
        "(bark)Say. | So.",
    ),
    ("a.csv", {"id": "cat", "caption": "So."}, {"templates": {"image": "img/{{ id }}.png"}}, "(cat) | So."),
    ("a.csv", {"image": "cat", "caption": "So."}, {"templates": {"image": "img/{{ image }}.png"}}, "(cat) | So."),
    ("a.csv", {"image": "x", "b": "img/dog.jpg", "caption": "So."}, {"columns": {"images": "b"}}, "(dog) | So."),
    ("a.jsonl", {"a": {"b": "bark.wav"}, "text": "So."}, {"columns": {"audio": "a.b"}}, "(bark) | So."),
    ("a.parquet", {"image": {"bytes": CAT, "path": "gone.png"}, "caption": "So."}, {}, "(cat) | So."),
    ("a.parquet", {"image": {"bytes": None, "path": "img/cat.png"}, "text": "So."}, {}, "(cat) | So."),
    ("a.parquet", {"audio": {"bytes": BARK}, "path": "/gone.wav", "transcription": "So."}, {}, "(bark) | So."),
    ("a.parquet", {"jpg": DOG, "txt": "So."}, {"columns": {"image": "jpg", "completion": "txt"}}, "(dog) | So."),
    ("a.parquet", {"images": [CAT, DOG], "prompt": "Hm?", "completion": "So."}, {}, "(cat)(dog)Hm? | So."),
    ("a.parquet", chat([BLANK | {"image": {"bytes": CAT}}, ASK], [ASK]), {}, "(cat)What? | What?"),
    ("a.parquet", chat([BLANK, ASK], [ASK], images=[{"bytes": CAT}]), {}, "(cat)What? | What?"),
]


@pytest.mark.parametrize(("name", "row", "source", "expected"), TABLES, ids=range(len(TABLES)))
def test_a_table_has_a_file_and_what_is_said_of_it(read, name, row, source, expected):
    assert (read(row, name=name, **source), read.warnings) == ([expected], [])


def test_a_workbook_names_pictures_below_a_title(read):
    cells = [["Holiday"], ["image", "caption"], ["img\\cat.png", "A cat."]]
    assert read(name="a.xlsx", content=workbook(*cells)) == ["(cat) | A cat."]


def test_rows_of_text_may_be_among_those_with_pictures(read):
    rows = [{"prompt": "Hm?", "completion": "So.", "images": each} for each in ([{"bytes": CAT}], [], None)]
    assert read(*rows, name="a.parquet") == ["(cat)Hm? | So.", "Hm? | So.", "Hm? | So."]


def test_a_text_that_only_names_where_it_is_from_stays_text_with_a_warning(read):
    assert read({"path": "bark.wav", "text": "So."}, {"path": "a.py", "text": "So."}) == ["So."] * 2
    assert [each.partition("line 1: ")[2] for each in read.warnings] == [
        "the column path is left out. To train on its clips, set columns: {audio: path}."
    ]
    assert read({"image_url": "img/cat.png", "prompt": "Hm?", "completion": "So."}) == ["Hm? | So."]
    assert "set columns: {image: image_url}" in read.warnings[0]
    assert read({"photo": {"bytes": CAT}, "prompt": "Hm?", "completion": "So."}, name="a.parquet") == ["Hm? | So."]
    assert "set columns: {image: photo}" in read.warnings[0]


PLAIN = {"prompt": "Hm?", "completion": "So."}
MAP_PICTURES = "the column scan is left out. To train on its pictures, set columns: {image: scan}."
MAP_CLIPS = "the column scan is left out. To train on its clips, set columns: {audio: scan}."
UNREAD = [
    *((f"a.{kind}", cell, MAP_PICTURES) for kind in ("jsonl", "csv", "parquet") for cell in (BOTH[0], BOTH, CAT_URL)),
    *(("a.parquet", cell, MAP_PICTURES) for cell in (CAT, [DOG], {"bytes": CAT, "path": None})),
    ("a.parquet", {"bytes": BARK, "path": "1"}, MAP_CLIPS),
    ("a.parquet", {"array": [0.5, 0.1], "sampling_rate": 8000}, MAP_CLIPS),
    ("a.jsonl", encoded(BARK), MAP_CLIPS),
    ("a.jsonl", "a.mp4", "the column scan is left out, since video is not trained."),
]


@pytest.mark.parametrize(("name", "cell", "warning"), UNREAD, ids=range(len(UNREAD)))
def test_files_under_any_other_name_leave_a_job_of_text_with_a_warning_whose_advice_works(read, name, cell, warning):
    rows = [PLAIN | {"scan": each} for each in (None, cell, cell)]
    assert read(*rows, name=name) == ["Hm? | So."] * 3
    assert read.warnings == [f"data/{name}, line {3 if name == 'a.csv' else 2}: {warning}"]
    if kind := {MAP_PICTURES: "image", MAP_CLIPS: "audio"}.get(warning):
        assert (read(*rows, name=name, columns={kind: "scan"})[1][0], read.warnings) == ("(", [])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_further_file_is_named_and_another_name_of_the_rows_own_is_not(read, name):
    row = PLAIN | {"image": BOTH[0], "id": "cat.png", "site": "abc.net.au", "image_2": BOTH[1]}
    assert read(row, name=name) == ["(cat)Hm? | So."]
    assert [each.partition("line 1: ")[2] for each in read.warnings] == [
        "the column image_2 is left out. To train on its pictures, list them with the others in a column images."
    ]


def test_a_method_that_samples_says_that_the_model_does_not_get_such_files(read):
    read({"prompt": "Hm?", "scan": CAT, "photo": BOTH[0]}, name="a.parquet", method="grpo")
    assert [each.partition("line 1: ")[2] for each in read.warnings] == [
        f"the model does not get the column {name}, because this method takes only text." for name in ("scan", "photo")
    ]


@pytest.mark.parametrize(
    ("method", "column"),
    [
        ("grpo", pa.array([[(1, "one")]], pa.map_(pa.int8(), pa.string()))),
        ("sft", pa.array([{"note": "a", "at": 2**62}], pa.struct({"note": pa.string(), "at": pa.timestamp("ms")}))),
        ("sft", pa.array([b"\xff\xfe"], pa.binary()).view(pa.string())),
    ],
    ids=["numbers as keys", "no date", "no text"],
)
def test_looking_for_files_does_not_stumble_over_a_column_that_nothing_needs(read, column, method):
    write_table(pa.Table.from_pylist([PLAIN]).append_column("other", column), content := io.BytesIO())
    (row,) = read(name="a.parquet", content=content.getvalue(), method=method)
    assert (row[:5], read.warnings) == ("Hm? |", [])


def test_what_would_cut_or_resize_a_file_is_named(read):
    read({"audio": "bark.wav", "offset": 1.5, "text": "So."}, chat([BLANK | {"path": BOTH[0], "max_pixels": 9}], "So."))
    assert ["the column offset is left out" in read.warnings[0], "max_pixels" in read.warnings[1]] == [True] * 2


def test_a_decoded_clip_keeps_its_samples_channels_and_rate():
    samples = np.random.default_rng(0).uniform(-1, 1, (2, 50))
    (examples := reader()).read(
        {"audio": {"array": samples.tolist(), "sampling_rate": 8000, "path": "gone.wav"}, "text": "So."}
    )
    heard, rate = soundfile.read(io.BytesIO(examples.media[0].read()))
    assert (rate, heard.T) == (8000, pytest.approx(samples, abs=1e-9))


ASKED = [{"role": "user", "content": [BLANK | {"path": BOTH[0]}, ASK]}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("Cat.", "Dog."))
PAIRS = {
    "a column": {"prompt": "<image>What?", "chosen": "Cat.", "rejected": "Dog.", "images": BOTH[:1]},
    "no placeholder": {"prompt": "What?", "chosen": GOOD, "rejected": BAD, "image": BOTH[0]},
    "parts": {"prompt": ASKED, "chosen": "Cat.", "rejected": "Dog."},
    "parts alone": {"prompt": ASKED[0]["content"], "chosen": "Cat.", "rejected": "Dog."},
    "whole conversations": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "ms-swift": chat("<image>What?", "Cat.", rejected_response="Dog.", images=BOTH[:1]),
    "OpenAI": {"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD},
}


@pytest.mark.parametrize("form", PAIRS)
def test_the_answers_of_a_pair_share_their_prompts_picture(read, form):
    assert (read(PAIRS[form], method="dpo"), read.warnings) == (["(cat)What? | Cat. > (cat)What? | Dog."], [])
    (examples := reader(format="preference")).read(json.loads(json.dumps(PAIRS[form])))
    assert len(examples.media) == 1


UNSEEN = [{"role": "user", "content": "What?"}]


@pytest.mark.parametrize(
    ("method", "row"),
    [("dpo", {"chosen": UNSEEN + GOOD, "rejected": UNSEEN + BAD}), ("kto", {"completion": UNSEEN + GOOD, "label": 1})],
)
def test_a_picture_that_only_an_ignored_prompt_has_is_named(read, method, row):
    video = [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}, ASK]}]
    alone = read(row, method=method)
    assert read(*(row | {"prompt": prompt} for prompt in (ASKED, json.dumps(ASKED), video)), method=method) == alone * 3
    picture, other = read.warnings
    assert "line 1 and 1 more: the column prompt is left out" in picture
    assert ("Its picture is nowhere else" in picture, "video is not trained" in other) == (True, True)


def test_an_ignored_prompt_may_repeat_a_picture_that_the_row_has(read):
    rows = [PAIRS["whole conversations"], {"chosen": UNSEEN + GOOD, "rejected": UNSEEN + BAD, "images": BOTH[:1]}]
    found = read(*(row | {"prompt": ASKED} for row in rows), method="dpo")
    assert (found, read.warnings) == (["(cat)What? | Cat. > (cat)What? | Dog."] * 2, [])


def test_the_rejected_answer_may_see_another_picture(read):
    row = PAIRS["ms-swift"] | {"rejected_images": BOTH[1:]}
    assert read(row, method="dpo") == ["(cat)What? | Cat. > (dog)What? | Dog."]
    row = chat("What?", "Cat.", rejected_response="Dog.", rejected_images=BOTH[1:])
    assert read(row, method="dpo") == ["What? | Cat. > (dog)What? | Dog."]


def test_a_rated_answer_has_its_picture(read):
    assert read(chat("<image>What?", "Dog.", images=BOTH[:1], label=False), method="kto") == ["(cat)What? | Dog."]


def test_a_prompt_to_sample_from_is_refused_if_it_asks_for_a_picture(read):
    found = read({"prompt": ASKED}, {"prompt": "<image>What?", "images": BOTH[:1]}, method="grpo")
    assert ["has a picture, and the methods that sample (grpo" in str(each) for each in found] == [True] * 2


REFUSED = [
    (chat("<image><image>", "So.", images=BOTH[:1]), "2 placeholders <image> and 1 picture"),
    (chat("<image>", "So.", images=BOTH), "1 placeholder <image> and 2 pictures"),
    (chat("<audio>", "So.", audios=[]), "1 placeholder <audio> and 0 clips"),
    (chat([BLANK, ASK], "So."), "1 placeholder <image> and 0 pictures"),
    (chat([BLANK | {"index": 1}], "So.", images=BOTH[:1]), "each placeholder needs its own picture"),
    (chat("a", "b", "c", "d", images=BOTH), "0 placeholders <image> and 2 pictures"),
    (chat([BLANK | {"path": BOTH[0]}], "So.", images=BOTH[1:]), "0 placeholders <image> and 1 picture"),
    (chat("Draw.", "<image>", images=BOTH[:1]), "an assistant's turn has a picture"),
    (chat("Draw.", [BLANK | {"path": BOTH[0]}]), "an assistant's turn has a picture"),
    (chat(f"<image>{mark(0)}", "So.", images=BOTH[:1]), "noncharacter"),
    (chat("<image>", "So.", images=BOTH[:1], image=BOTH[1]), "the columns images and image have different pictures"),
    (chat("<video>", "So.", videos=["a.mp4"]), "video is not trained"),
    (chat("<image>", "So.", images=["a.MOV"]), "video is not trained"),
    (chat([{"type": "video", "path": "a.mp4"}], "So."), "video is not trained"),
    (chat([{"type": "video_url", "video_url": {"url": "a"}}], "So."), "video is not trained"),
    (chat([{"fileData": {"mimeType": "video/mp4", "fileUri": "a"}}], "So."), "video is not trained"),
    (chat([{"type": "image_url", "image_url": "data:video/mp4;base64,AAAA"}], "So."), "video is not trained"),
    ({"video": "a.mp4", "caption": "So."}, "the column video has a video"),
    ({"path": "a.mp4", "sentence": "So."}, "the column path has a video"),
    (chat([{"inlineData": {"mimeType": "application/pdf", "data": "AAAA"}}], "So."), "a part that is not text"),
    (chat([{"type": "input_image", "file_id": "file-1"}], "So."), "by its id at a provider"),
    (chat([{"type": "image_url", "image_url": "data:image/png;base64,A*A"}], "So."), "not valid base64"),
    (chat([{"type": "image_url", "image_url": "data:image/png;base64,"}], "So."), "picture 1 is an empty file"),
    (chat([BLANK | {"path": BOTH[0]}] * 2001, "So."), "more than 2,000 pictures and clips"),
    (chat("<image>", "So.", images=[3]), "as a path, a data: URL or bytes"),
    (chat("<image>", "So.", images=[{"width": 3}]), "neither a path nor bytes"),
    ({"audio": {"array": [3000, -20], "sampling_rate": 8000}, "text": "So."}, "samples from -1 to 1"),
    ({"image": "", "caption": "So."}, "no picture, clip or prompt"),
    ({"image": BOTH[0], "caption": " "}, "the caption is empty"),
    ({"image": BOTH[0], "question": "Hm?", "answer": "So.", "caption": "Other."}, "beside a picture or a clip, one of"),
]


@pytest.mark.parametrize(("row", "words"), REFUSED, ids=range(len(REFUSED)))
def test_a_row_whose_media_cannot_be_placed_is_refused_by_the_cause(read, row, words):
    (problem,) = read(row)
    assert isinstance(problem, BadRow)
    assert words in str(problem)


def test_a_table_whose_caption_has_another_name_is_told_the_known_ones(read):
    with pytest.raises(InvalidData, match=r"no header names .* beside a picture or a clip, one of completion, caption"):
        read({"image": BOTH[0], "titel": "So."}, name="a.csv")


def test_a_table_of_videos_is_refused_by_name_and_a_text_may_say_which_it_is_from(read):
    with pytest.raises(InvalidData, match=r"no header names .* video is not trained"):
        read({"video": "a.mp4", "caption": "So."}, name="a.csv")
    row = {"file_name": "a.mp4", "text": "So."}
    assert "the column file_name has a video" in str(read(row, name="metadata.csv")[0])
    assert read(row, name="a.csv") == read(row, name="metadata.csv", format="text") == ["So."]


def test_a_row_without_its_file_is_not_learnt_from_a_prompt_that_all_rows_have(read):
    rows = [{"image": cell, "completion": "So.", "topic": "it"} for cell in (BOTH[0], "")]
    whole, problem = read(*rows, name="a.csv", templates={"prompt": "Describe it."})
    assert (whole, "the row has no picture" in str(problem)) == ("(cat)Describe it. | So.", True)
    assert read(*rows, name="a.csv", templates={"prompt": "Describe {{ topic }}."})[1] == "Describe it. | So."


def test_a_document_is_not_learnt_without_its_picture(read):
    assert "the column image is not read" in str(read({"image": BOTH[0], "text": "So."}, format="text")[0])


def test_a_misspelt_column_of_pictures_does_not_leave_a_job_of_text(read):
    with pytest.raises(InvalidData, match=r"no row has the column 'fotos'. Correct data\.train\.0\.columns"):
        read({"foto": BOTH[0], "prompt": "Hm?", "completion": "So."}, columns={"image": "fotos"})
    rows = [
        {"foto": BOTH[0], "caption": "So."},
        chat("<image>", "So.", foto=BOTH[0]),
        {"fotos": BOTH[0], "text": "So."},
    ]
    found = read(*rows, columns={"image": "fotos"})
    assert [str(each).partition(";")[0] for each in found[:2]] == ["the row has no column 'fotos'"] * 2


PHOTO = b"\xff\xd8\xff" + random.Random(0).randbytes(4_000_000)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_photo_inside_a_row_may_be_larger_than_a_rows_text(read, kind):
    url = f"data:image/jpeg;base64,{encoded(PHOTO)}"
    rows = [
        {"image": url, "prompt": "Hm?", "completion": "So."},
        {"image": BOTH[0], "prompt": url, "completion": "So."},
        {"image": BOTH[1], "prompt": "Hm?", "completion": "So."},
    ]
    photo, as_text, after = read(*rows, name=f"a.{kind}")
    assert (photo, after) == (f"({len(PHOTO)} bytes)Hm? | So.", "(dog)Hm? | So.")
    assert str(as_text) == row_size.TOO_LARGE


def test_json_may_escape_a_photos_slashes(read):
    content = json.dumps({"image": encoded(PHOTO), "text": "So."}).replace("/", "\\/").encode()
    assert read(content=content) == [f"({len(PHOTO)} bytes) | So."]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_row_with_its_files_has_a_limit_too(read, monkeypatch, kind):
    for module in (row_size, records, table, parquet):
        monkeypatch.setattr(module, "MAX_ROW_WITH_MEDIA", 2**22)
    cell = [PHOTO] * 3 if kind == "parquet" else encoded(PHOTO)
    try:
        (problem,) = read({"images": cell, "text": "So."}, name=f"a.{kind}")
    except InvalidData as error:
        problem = error
    assert "of 4 MiB with the files inside it" in str(problem)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 2)
    | st.sampled_from(["", "<image>", "a.png", "image", "data:,", mark(0)]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "image", "bytes", "path", "array", "index", "inlineData"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)
ROWS = [*TWO_PICTURES.values(), *PAIRS.values(), *(chat([part], "So.") for part in PICTURE_PARTS.values())]


def with_one_value_replaced(data, value):
    if not (value and isinstance(value, dict | list)) or data.draw(st.integers(0, 7)) == 7:
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = with_one_value_replaced(data, value[key])
    return value


@settings(max_examples=300)
@given(st.data(), st.sampled_from(ROWS))
def test_a_damaged_row_is_refused_or_has_a_mark_for_each_item_and_no_other(data, row):
    examples = reader(format="preference" if row in PAIRS.values() else "auto")
    damaged = with_one_value_replaced(data, json.loads(json.dumps(row)))
    try:
        example = examples.read(damaged if isinstance(damaged, dict) else {})
    except BadRow:
        return
    written = json.dumps(example, default=vars, ensure_ascii=False)
    assert "\\u0000" not in written
    if examples.media:
        assert set(map(int, MARK.findall(written))) == set(range(len(examples.media)))
