"""Rows with pictures and sound get the tokens and tensors that the model's own processor gives."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from finetune_worker.common.errors import InvalidData, InvalidModel
from finetune_worker.data.media import voxtral
from finetune_worker.data.media.processor import MediaProcessor
from tests.support.media_inputs import answer_labels, stock_inputs, stock_processor
from tests.support.media_models import FAMILIES, kind_of
from tests.support.media_reading import MediaReading, text, turns
from tests.support.media_rows import media_bytes, media_chats, picture, picture_bytes, sound, sound_bytes
from tests.support.models import CHAT_TEMPLATE
from tests.support.real_model import skip_unless_the_hub_has

IMAGE = "<image>" * 4


@pytest.fixture
def read(tmp_path):
    return MediaReading(tmp_path)


@pytest.fixture
def llava(tiny_media_model):
    return tiny_media_model("llava")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_has_the_processors_ids_and_tensors_and_only_its_answers_are_learnt(read, tiny_media_model, family):
    folder, rows = tiny_media_model(family), media_chats(read.folder, kind_of(family), 5, items=(0, 1, 2, 3))
    dataset, stock = read(folder, rows), stock_processor(folder)
    processor = MediaProcessor(stock)
    assert (len(dataset), read.summary.warnings, processor.kinds) == (5, [], {kind_of(family)})
    for (sequence,), row in zip(dataset, rows, strict=True):
        expected = stock_inputs(stock, row["messages"], read.folder)
        ids, _ = expected.pop("input_ids"), expected.pop("attention_mask")
        # Nothing is learnt from the line break after the last stop token.
        assert sequence.ids.tolist() == ids[0, :-1].tolist()
        assert sequence.supervised.tolist() == [
            label != -100 for label in answer_labels(stock.tokenizer, ids[0, :-1].tolist())
        ]
        parts = [part for each in row["messages"] for part in each["content"] if "path" in part]
        contents = [dataset.media.read(span.key) for span in sequence.media]
        assert contents == [(read.folder / part["path"]).read_bytes() for part in parts]
        prepared = [processor.prepare(kind_of(family), content) for content in contents]
        assert [sequence.ids[each.start : each.end].tolist() for each in sequence.media] == [
            item.ids.tolist() for item in prepared
        ]
        inputs = processor.model_inputs(ids, prepared)
        if family in ("idefics3", "smolvlm") and parts:
            # These models take the tiles in any arrangement, and drop those that are all zeros.
            is_tile = inputs["pixel_values"].flatten(2).any(2)
            inputs = {name: tensor[is_tile][None] for name, tensor in inputs.items()}
        torch.testing.assert_close(inputs, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_measuring_gives_what_preparing_does_also_for_a_size_that_was_seen(tiny_media_model, family):
    processor, kind = MediaProcessor(stock_processor(tiny_media_model(family))), kind_of(family)
    for content in [processor.blank(kind), *(media_bytes(kind, seed) for seed in (0, 1, 2, 4, 5))]:
        with torch.autocast("cpu", torch.bfloat16):
            measured, prepared = processor.measure(kind, content), processor.prepare(kind, content)
        assert (measured.key, measured.text, measured.shapes) == (prepared.key, prepared.text, prepared.shapes)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "llava", "qwen3_vl"])
def test_a_picture_of_one_or_three_pixels_a_side_keeps_its_colours(tiny_media_model, family):
    processor = MediaProcessor(stock_processor(tiny_media_model(family)))
    for size in [(1, 1), (3, 3), (40, 3), (40, 1), (3, 40)]:
        assert len(processor.prepare("image", picture_bytes(1, size)).ids) >= 4


def with_tokenizer(folder, copy, change):
    shutil.copytree(folder, copy)
    content = json.loads((copy / "tokenizer.json").read_text())
    change(content)
    (copy / "tokenizer.json").write_text(json.dumps(content))
    return copy


def test_white_space_around_a_picture_shares_its_token_with_the_templates(read, tiny_media_model, tmp_path):
    def join_line_breaks(content):
        first = max(token["id"] for token in content["added_tokens"]) + 1
        content["model"]["vocab"] |= {"ĊĊ": first, "ĊĊĊ": first + 1}
        content["model"]["merges"] = [["Ċ", "Ċ"], ["ĊĊ", "Ċ"]]
        content["pre_tokenizer"]["use_regex"] = False

    folder = with_tokenizer(tiny_media_model("gemma3"), tmp_path / "gemma", join_line_breaks)
    row = turns([read.picture(0), read.picture(1), text("\nWhich?")], "This.")
    ((sequence,),), stock = read(folder, [row]), stock_processor(folder)
    assert sequence.ids.tolist() == stock_inputs(stock, row["messages"], read.folder)["input_ids"][0, :-1].tolist()
    assert stock.tokenizer.convert_tokens_to_ids("ĊĊĊ") in sequence.ids
    assert [span.end - span.start for span in sequence.media] == [6, 6]


def test_the_crops_of_pan_and_scan_are_in_their_pictures_span(tiny_media_model):
    stock = stock_processor(tiny_media_model("gemma3"))
    stock.images_kwargs = {**stock.images_kwargs, "do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    processor = MediaProcessor(stock)
    ids = stock(text="a<start_of_image>b", images=[picture(1)])["input_ids"][0]
    (span,) = processor.spans(np.array(ids, np.int32), [processor.prepare("image", picture_bytes(1))])
    assert ids[span.start : span.end].count(stock.tokenizer.boi_token_id) == 3


def test_a_processor_that_changes_the_text_beside_a_picture_is_refused(tiny_media_model):
    tokenizer = stock_processor(tiny_media_model("idefics3")).tokenizer
    images = tf.Idefics2ImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 16})
    stock = tf.Idefics2Processor(images, tokenizer, image_seq_len=3)
    assert tokenizer.decode(stock(text="<image>b", images=[picture(1)])["input_ids"][0]).endswith("> b")
    with pytest.raises(InvalidModel, match="Idefics2Processor does more to a prompt"):
        MediaProcessor(stock)


# In the manner of LLaVA 1.5's: it takes only parts, writes the pictures first, and leaves <s> to the processor.
PICTURES_FIRST = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def test_a_processor_that_adds_the_first_token_itself_is_followed(read, llava, tmp_path):
    symbols = ["<s>", "</s>", "<image>", "▁", "\n", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(symbols[:3])
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    images = stock_processor(llava).image_processor
    stock = tf.LlavaProcessor(images, tokenizer, 8, "default", PICTURES_FIRST, num_additional_image_tokens=1)
    stock.save_pretrained(folder := shutil.copytree(llava, tmp_path / "llava"))

    dataset = read(folder, [turns("Hi", "Ho"), turns([text("What is"), read.picture(0), text("here?")], "Dots")])
    questions = [[text("Hi")], [text("What is"), {"type": "image", "image": picture(0)}, text("here?")]]
    for (sequence,), question, answer in zip(dataset, questions, (" Ho</s>", " Dots</s>"), strict=True):
        chat = turns(question)["messages"]
        (prompt,) = stock.apply_chat_template(chat, add_generation_prompt=True, tokenize=True, return_tensors="pt")
        assert sequence.ids[~sequence.supervised].tolist() == prompt.tolist()
        assert prompt[0] == 0
        assert tokenizer.decode(sequence.ids).endswith(f"ASSISTANT:{answer}")


def test_a_template_for_text_gets_the_placeholder_in_the_text_and_a_warning(read, llava):
    rows = [turns([text("See "), read.picture(0), text(".")], "Seen")]
    (shown,) = read.shown(read(llava, rows, model={"chatTemplate": CHAT_TEMPLATE}))
    assert shown == f"<|start|>user\nSee {IMAGE}.<|end|>\n<|start|>assistant\n[Seen<|end|>]"
    assert "model.chatTemplate does not write pictures" in read.summary.warnings[0]


def test_a_template_that_leaves_a_picture_out_is_named(read, llava):
    only_first = PICTURES_FIRST.replace("'image') %}", "'image') if m == messages[0] %}")
    rows = [turns([read.picture(0)], "a", [read.picture(1), text("And?")], "b")]
    with pytest.raises(InvalidData, match="line 1: the model's chat template leaves out a picture"):
        read(llava, rows, model={"chatTemplate": only_first})


def test_each_sequence_of_a_chat_whose_history_is_rewritten_has_its_own_pictures(read, llava):
    template = (llava / "chat_template.jinja").read_text()
    forgetful = template.replace("{{ m.content }}", "{{ m.content if loop.last else '…' }}")
    rows = [turns([read.picture(0)], "a", [read.picture(1)], "b")]
    dataset = read(llava, rows, model={"chatTemplate": forgetful})
    contents = [[dataset.media.read(span.key) for span in sequence.media] for sequence in dataset[0]]
    assert contents == [[picture_bytes(0)], [picture_bytes(0), picture_bytes(1)]]


def test_a_long_chat_has_each_picture_in_its_place(read, llava):
    contents = [content for turn in range(40) for content in ([read.picture(turn), text(f"{turn}?")], f"{turn}!")]
    dataset, row = read(llava, [turns(*contents)]), turns(*contents)
    ((sequence,),) = dataset
    assert (
        sequence.ids.tolist()
        == stock_inputs(stock_processor(llava), row["messages"], read.folder)["input_ids"][0, :-1].tolist()
    )
    assert [dataset.media.read(span.key) for span in sequence.media] == list(map(picture_bytes, range(40)))


def test_a_raw_prompt_has_the_pictures_tokens_and_no_template(read, llava):
    row = {"prompt": "<image>Caption:", "completion": " dots", "images": [read.picture(0)["path"]]}
    dataset = read(llava, [row], train=[{"path": "train.jsonl", "raw": True}])
    assert read.shown(dataset) == [f"{IMAGE}Caption:[ dots<|end|>]"]


@pytest.mark.parametrize(("family", "token"), [("llava", "<image>"), ("gemma3", "<image_soft_token>")])
def test_text_that_spells_a_placeholder_is_refused_even_before_the_first_picture(read, tiny_media_model, family, token):
    rows = [turns(f"What is {token}?", "A tag"), turns([read.picture(0)], "Dots"), turns([read.picture(1)], token)]
    with pytest.raises(InvalidData, match=f"line 1: the text spells {token}, the placeholder of a picture"):
        read(tiny_media_model(family), rows)
    assert len(read(tiny_media_model(family), rows, invalidRows="skip")) == 1


@pytest.mark.parametrize("raw", [False, True])
def test_a_row_that_has_lost_its_column_of_pictures_is_refused_whatever_the_models_token(read, tiny_media_model, raw):
    asked = {"prompt": "<image>Is <audio> HTML?", "completion": "Yes, unlike <image>."}
    rows = [asked | {"images": [read.picture(0)["path"]]}, asked]
    with pytest.raises(InvalidData, match="line 2: the text spells <image>, the placeholder of a picture"):
        read(tiny_media_model("gemma3"), rows, train=[{"path": "train.jsonl", "raw": raw}])


def test_a_model_that_is_given_ears_and_no_clip_is_warned_of(read, tiny_model, tiny_whisper):
    ears = {"audioEncoder": {"path": str(tiny_whisper)}}
    (read.folder / "a.wav").write_bytes(sound_bytes(0))
    for column, warnings in (("recording", 1), ("audio", 0)):
        read(tiny_model(), [{column: "a.wav", "prompt": "Say it.", "completion": "One"}], model=ears)
        assert sum("No row has a clip" in each for each in read.warnings()) == warnings


def test_text_alone_on_a_language_model_with_eyes_is_read_without_the_processor(read, tiny_media_model, tmp_path):
    folder = shutil.copytree(tiny_media_model("gemma3"), tmp_path / "gemma")
    (folder / "processor_config.json").unlink()
    dataset = read(folder, [turns("What is <image_soft_token>?", "A tag")])
    assert (len(dataset), dataset.media, read.summary.media) == (1, None, None)
    with pytest.raises(InvalidModel, match="has no processor"):
        read(folder, [turns([read.picture(0)], "Dots")])


def test_a_conversation_before_the_first_picture_gets_a_template_that_only_the_processor_has(
    read, tiny_media_model, tmp_path
):
    folder = shutil.copytree(tiny_media_model("gemma3"), tmp_path / "gemma")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": (folder / "chat_template.jinja").read_text()})
    )
    (folder / "chat_template.jinja").unlink()
    rows = [turns("Hi", "Ho"), turns([read.picture(0)], "Dots")]
    assert read.shown(read(folder, rows)) == read.shown(read(tiny_media_model("gemma3"), rows))


def test_processor_args_change_what_a_picture_costs(read, tiny_media_model):
    rows, folder = [turns([read.picture(0)], "Dots")], tiny_media_model("idefics3")
    costs = [len(read(folder, rows, processorArgs=args)[0][0]) for args in ({}, {"do_image_splitting": False})]
    assert costs[0] - costs[1] == 4 * 6 + 3


def test_a_clip_past_what_the_processor_would_keep_is_refused(read, tiny_media_model):
    def row(seconds):
        return turns([read.file("clip.wav", sound_bytes(0, seconds), "audio")], "Tone")

    folder = tiny_media_model("qwen2_audio")
    assert read(folder, [row(2)])
    assert read.summary.media.largest["audio"].tokens == 50
    with pytest.raises(InvalidData, match=r"line 1: clip 1 lasts 2\.50 seconds, and the model's limit is 2\..* Cut it"):
        read(folder, [row(2.5)])
    # Decoding this file would show that it has nothing after its header.
    header = read.file("long.flac", sound_bytes(0, 3, rate=8000, format="FLAC")[:200], "audio")
    with pytest.raises(InvalidData, match=r"line 1: clip 1 lasts 3\.00 seconds, and the model's limit is 2\."):
        read(folder, [turns([header], "Tone")])
    with pytest.raises(InvalidData, match="line 1: clip 1 is so short that the model has no token for it"):
        read(folder, [row(0.005)])


def test_voxtral_hears_a_long_clip_in_windows_as_its_processor_does(tiny_media_model):
    stock = stock_processor(tiny_media_model("voxtral"))
    prepared = MediaProcessor(stock).prepare("audio", sound_bytes(0, 31))
    expected = stock._retrieve_input_features([sound(0, 31)], **stock.audio_kwargs)
    assert prepared.ids.tolist() == [24] * 750
    torch.testing.assert_close(prepared.inputs, {"input_features": expected}, rtol=0, atol=0.02)


def test_voxtrals_template_writes_mistrals_format(tiny_media_model):
    tokenizer = stock_processor(tiny_media_model("voxtral")).tokenizer
    messages = [
        {"role": "system", "content": "Be brief."},
        *turns([{"type": "audio"}, text("Who?")], "Me ")["messages"],
    ]
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    assert tokenizer.apply_chat_template(messages, chat_template=voxtral.CHAT_TEMPLATE, tokenize=False, **ends) == (
        "<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST][BEGIN_AUDIO][AUDIO]Who?[/INST]Me</s>"
    )


def test_a_model_that_cannot_take_a_rows_media_says_which_would(read, llava, tiny_model):
    clip = read.file("clip.wav", sound_bytes(0), "audio")
    cases = [
        (tiny_model(), read.picture(0), "the row has picture 1, but the model takes only text. Use a model that takes"),
        (tiny_model(), clip, "give this one model.audioEncoder"),
        (llava, clip, "clip 1 cannot be used, since the model takes no clips"),
    ]
    for folder, part, problem in cases:
        with pytest.raises(InvalidData, match=re.escape(problem)):
            read(folder, [turns([part], "Yes")])


@pytest.mark.matrix
@pytest.mark.parametrize("arguments", [{}, {"do_image_splitting": False}])
def test_the_real_smolvlm_gets_its_processors_ids(read, arguments):
    skip_unless_the_hub_has(name := "HuggingFaceTB/SmolVLM-256M-Instruct")
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja"])
    stock = tf.AutoProcessor.from_pretrained(folder, **arguments)
    questions = [[read.picture(1), text("What is it?")], [text("And\n"), read.picture(2)], [text("Only text")]]
    dataset = read(folder, [turns(question, "Dots.") for question in questions], processorArgs=arguments)
    for (sequence,), question, images in zip(dataset, questions, ([picture(1)], [picture(2)], None), strict=True):
        rendered = stock.apply_chat_template(turns(question, [text("Dots.")])["messages"])
        assert sequence.ids.tolist() == stock(text=rendered.rstrip(), images=images)["input_ids"][0]
        assert stock.decode(sequence.ids[sequence.supervised]) == " Dots.<end_of_utterance>"
