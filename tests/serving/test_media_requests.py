"""Which pictures and clips the server takes in a request, and what it says of those that it does not."""

import asyncio
import io
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

from finetune_worker.commands.served_models import open_models
from finetune_worker.commands.served_source import ServeOptions, find_source
from tests.support.media_rows import picture, picture_bytes, sound_bytes
from tests.support.models import CHAT_TEMPLATE
from tests.support.served_media import client_of, greedy_reply, openai_part, tokens_of

QUESTION = {"type": "text", "text": "What is it?"}
PICTURE, CLIP = openai_part("image", picture_bytes(1)), openai_part("audio", sound_bytes(1))


@pytest.fixture(scope="module")
def models(tiny_media_model, tiny_model):
    folders = {"eyes": tiny_media_model("idefics3"), "ears": tiny_media_model("qwen2_audio"), "text": tiny_model()}
    with ExitStack() as stack:
        yield {name: stack.enter_context(open_models(str(each)))[each.name] for name, each in folders.items()}


def using(models, work):
    async def run():
        async with client_of(models) as client:
            return await work(client)

    return asyncio.run(run())


def said(*parts, role="user"):
    return [{"role": role, "content": list(parts)}]


def answer(models, name, *parts):
    return tokens_of(using(models, lambda client: greedy_reply(client, name, said(*parts))))


def refusal(models, name, messages):
    with pytest.raises(openai.BadRequestError) as raised:
        using(models, lambda client: greedy_reply(client, name, messages))
    return raised.value.body


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_a_photograph_is_turned_upright_and_a_clip_is_taken_in_any_format(models):
    (exif := Image.Exif())[0x0112] = 6
    on_its_side = openai_part("image", saved(picture(1).transpose(Image.Transpose.ROTATE_90), exif=exif))
    for name, given, plain in (
        ("eyes", on_its_side, PICTURE),
        ("ears", openai_part("audio", sound_bytes(1, format="FLAC")), CLIP),
    ):
        prompt, tokens, logprobs = answer(models, name, plain, QUESTION)
        assert answer(models, name, given, QUESTION) == (prompt, tokens, pytest.approx(logprobs, abs=0.01))


def test_an_address_is_not_fetched_and_a_path_is_not_read(models, tmp_path):
    (file := tmp_path / "a.png").write_bytes(picture_bytes(1))
    fetched = []

    async def give(request):
        fetched.append(request.path)
        return web.FileResponse(file)

    async def ask(client):
        (site := web.Application()).router.add_get("/a.png", give)
        async with TestServer(site) as server:
            for part in (
                *map(at, (str(server.make_url("/a.png")), file.as_uri(), str(file))),
                {"type": "image", "path": str(file)},
            ):
                with pytest.raises(openai.BadRequestError, match="Picture 2 is given by an address or a path"):
                    await greedy_reply(client, "eyes", said(PICTURE, part))

    using(models, ask)
    assert fetched == []


@pytest.mark.parametrize(
    ("name", "messages", "message"),
    [
        ("text", said(PICTURE), "takes no pictures"),
        ("eyes", said(PICTURE, CLIP), "takes no clips"),
        ("eyes", said(PICTURE, openai_part("image", picture_bytes(2)[:80])), "Picture 2 is damaged or cut short"),
        ("eyes", said(at("data:image/png;base64,")), "Picture 1 is an empty file"),
        ("eyes", said(at("data:image/png;base64,#")), "not valid base64"),
        ("eyes", said({"type": "image"}), "Picture 1 is empty. Send the file itself"),
        ("eyes", said(openai_part("image", sound_bytes(1))), "Picture 1 is sound, and not a picture"),
        ("eyes", said(openai_part("image", saved(Image.new("1", (9000, 9000))))), "the limit is 70,000,000"),
        ("ears", said(openai_part("audio", sound_bytes(1, 2.5))), "Clip 1 lasts 2.50 seconds"),
        ("eyes", said({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}), "has a video"),
        ("eyes", said(PICTURE, {"type": "text", "text": "<image>"}), "spells <image>"),
        ("eyes", said(PICTURE, {"type": "text", "text": "\ufdd00\ufdd1"}), "U+FDD0"),
        ("eyes", [*said(PICTURE, role="assistant"), *said(QUESTION)], "Picture 1 is in an assistant's message"),
        ("eyes", said(*[PICTURE] * 200), "maximum context length is 2048 tokens, and the pictures and clips alone"),
    ],
)
def test_bad_media_are_refused_with_the_cause(models, name, messages, message):
    error = refusal(models, name, messages)
    assert message in error["message"]
    assert error["param"] == "messages"


def test_streams_choices_and_the_responses_route_see_the_picture_too(models):
    async def ask(client):
        settings = {"model": "eyes", "temperature": 0, "extra_body": {"return_token_ids": True}}
        streamed = [[], []]
        async for chunk in await client.chat.completions.create(
            messages=said(PICTURE, QUESTION), max_tokens=6, n=2, stream=True, **settings
        ):
            streamed[chunk.choices[0].index] += getattr(chunk.choices[0], "token_ids", [])
        parts = {"type": "input_image", "image_url": PICTURE["image_url"]["url"]}, QUESTION | {"type": "input_text"}
        response = await client.responses.create(input=said(*parts), max_output_tokens=6, **settings)
        return streamed, response.prompt_token_ids, response.token_ids

    prompt, tokens, _ = answer(models, "eyes", PICTURE, QUESTION)
    assert using(models, ask) == ([tokens, tokens], prompt, tokens)


def test_a_tools_result_may_be_a_picture_and_a_call_may_be_forced_after_it(tiny_media_model):
    function = {"name": "look", "arguments": "{}"}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
    messages = [*said(QUESTION), call, {"role": "tool", "tool_call_id": "a", "content": [PICTURE]}]
    calls = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    template = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)
    source = find_source(str(tiny_media_model("llava")), ServeOptions(), Path())
    source = replace(source, files=replace(source.files, chat_template=template))

    async def ask(client):
        tools = [{"type": "function", "function": {"name": "look"}}]
        settings = {"tools": tools, "tool_choice": "required", "extra_body": {"return_token_ids": True}}
        return await client.chat.completions.create(model=source.name, messages=messages, max_tokens=1, **settings)

    with open_models(source) as served:
        prompt = served[source.name].chat.tokenizer.decode(using(served, ask).prompt_token_ids)
    assert f'tool\n{"<image>" * 4}<|end|>\n<|start|>assistant\n<tool_call>{{"name": "look"' in prompt


def test_a_request_with_pictures_may_be_larger_than_one_with_text(models):
    padded = openai_part("image", picture_bytes(1) + bytes(25 * 2**20))
    assert answer(models, "eyes", padded, QUESTION)[:2] == answer(models, "eyes", PICTURE, QUESTION)[:2]
