"""model.chatTemplateFrom, and the hints that lead to it."""

import json
import random

import pytest
from tokenizers import processors
from typer.testing import CliRunner

from finetune_api.what import Model
from finetune_client.cli.main import app
from finetune_worker.common.errors import InvalidModel
from finetune_worker.models.template_source import resolve_template
from finetune_worker.storage.paths import Inputs
from tests.support.chats import random_chat
from tests.support.jobs import manifest
from tests.support.models import byte_tokenizer
from tests.support.templates import tokenizer_for, with_chatml
from tests.worker.test_hub import hub  # noqa: F401

ONE, OTHER = "{{ messages }}", "{{ tools }}"
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def resolve(tmp_path):
    def resolve(files=(), **fields):
        for name, content in dict(files).items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        model = Model.model_validate({"path": "base", **fields})
        return resolve_template(model, Inputs(str(tmp_path), tmp_path / "cache"))

    return resolve


def config(template):
    return json.dumps({"chat_template": template})


@pytest.mark.parametrize(
    ("path", "files", "expected"),
    [
        ("a.jinja", {"a.jinja": f"\ufeff{ONE}"}, ONE),
        ("a.json", {"a.json": config(ONE)}, ONE),
        ("m", {"m/chat_template.jinja": ONE, "m/tokenizer_config.json": config(OTHER)}, ONE),
        ("m", {"m/tokenizer_config.json": config(ONE)}, ONE),
        ("m", {"m/tokenizer_config.json": "{}", "m/chat_template.json": config(ONE)}, ONE),
        (
            "m",
            {"m/chat_template.jinja": ONE, "m/additional_chat_templates/tool_use.jinja": OTHER},
            {"default": ONE, "tool_use": OTHER},
        ),
        (
            "m",
            {
                "m/tokenizer_config.json": config(
                    [{"name": "default", "template": ONE}, {"name": "rag", "template": OTHER}]
                )
            },
            {"default": ONE, "rag": OTHER},
        ),
    ],
)
def test_a_path_is_a_file_or_a_models_folder(resolve, path, files, expected):
    assert resolve(files, chatTemplateFrom={"path": path}) == expected


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "there is no such file or folder"),
        ({"m/config.json": "{}"}, "has no chat template"),
        ({"m": "Just words."}, "has no chat template"),
        ({"m": b"\xff{{"}, "cannot be read as a chat template"),
        ({"m/tokenizer_config.json": "{"}, "cannot be read as a chat template"),
        ({"m/tokenizer_config.json": config([3])}, "cannot be read as a chat template"),
        ({"m/tokenizer_config.json": config({"../up": ONE})}, "not one that a file can have"),
    ],
)
def test_a_path_without_a_template_is_explained(resolve, files, words):
    with pytest.raises(InvalidModel, match=rf"model\.chatTemplateFrom\.path m.* {words}"):
        resolve(files, chatTemplateFrom={"path": "m"})


def test_a_name_fetches_the_template_and_no_weights(resolve, hub, tmp_path):  # noqa: F811
    hub.repositories["org/chat"] = {"chat_template.jinja": ONE, "model.safetensors": "", "tokenizer.json": ""}
    assert resolve(chatTemplateFrom={"name": "org/chat"}).startswith(ONE)
    assert [path.name for path in tmp_path.glob("models--org--chat/snapshots/*/*")] == ["chat_template.jinja"]
    for name, words in (("org/model", "has no chat template"), ("org/none", ".* is not on the Hub")):
        with pytest.raises(InvalidModel, match=rf"model\.chatTemplateFrom\.name {name} {words}"):
            resolve(chatTemplateFrom={"name": name})


@pytest.mark.matrix
def test_a_path_may_be_in_a_bucket(resolve, bucket, tmp_path, monkeypatch):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    resolve({"in/m/chat_template.jinja": ONE, "in/m/additional_chat_templates/tool_use.jinja": OTHER})
    bucket.put(tmp_path / "in", "in")
    assert resolve(chatTemplateFrom={"path": f"{bucket.uri}/in/m/chat_template.jinja"}) == ONE
    assert resolve(chatTemplateFrom={"path": f"{bucket.uri}/in/m"}) == {"default": ONE, "tool_use": OTHER}
    with pytest.raises(InvalidModel, match="there is no such file or folder"):
        resolve(chatTemplateFrom={"path": f"{bucket.uri}/in/none.jinja"})


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ("my.jinja", "{path: my.jinja}"),
        ("templates/chat.j2", "{path: templates/chat.j2}"),
        ("s3://bucket/model", "{path: s3://bucket/model}"),
        ("Qwen/Qwen3-8B", "{name: Qwen/Qwen3-8B}"),
        ("chatml", "{builtin: chatml}"),
        ("llama3", "to {builtin: chatml}, {name: a model} or {path: a file}"),
    ],
)
def test_a_name_in_the_place_of_jinja_text_gets_a_hint(resolve, given, hint):
    with pytest.raises(InvalidModel, match=r"set model\.chatTemplateFrom") as refusal:
        resolve(chatTemplate=given)
    assert hint in str(refusal.value)


def test_chatml_ends_turns_with_a_token_that_the_tokenizer_has_and_keeps_its_first_token():
    written = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
    assert with_chatml(tokenizer_for("qwen2")).apply_chat_template(CHAT, tokenize=False) == written
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    adds_bos = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    fitted = with_chatml(tokenizer).apply_chat_template(CHAT, tokenize=False)
    assert fitted == "<bos>" + written.replace("<|im_end|>", "<|end|>")


def test_check_names_the_template_that_drops_tools_and_its_cure_works(tmp_path, tiny_model):
    (tmp_path / "chats.jsonl").write_text(json.dumps(random_chat(random.Random(1), 1)))
    base = str(tiny_model(max_position_embeddings=2048))
    (tmp_path / "job.yaml").write_text(json.dumps(manifest(model={"path": base})))
    refused = CliRunner().invoke(app, ["check", str(tmp_path / "job.yaml")])
    assert f"leaves out part of the tools. The row is fine, but the template of {base} cannot" in refused.stderr
    cure = "--set=model.chatTemplateFrom={builtin: chatml}"
    cured = CliRunner().invoke(app, ["check", str(tmp_path / "job.yaml"), cure, "-o", "json"])
    found = json.loads(cured.stdout)
    assert "<tools>" in byte_tokenizer().decode(found["samples"][0]["sequences"][0]["ids"])
    assert not found["warnings"]
