"""What `finetune serve` answers the real openai client is what transformers generates with the trained model."""

import asyncio
import json
import os
import shutil
import signal
import socket
import threading

import openai
import pytest
import torch
from aiohttp.test_utils import TestServer
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from finetune_worker.commands.export import ExportOptions, WrongArgument, export_run
from finetune_worker.commands.serve import serve
from finetune_worker.commands.served_models import open_models
from finetune_worker.commands.served_source import ServeOptions
from finetune_worker.common.errors import InvalidModel
from finetune_worker.inference.loading import load_model, model_spec_of
from finetune_worker.models import hub
from finetune_worker.models.files import ModelFiles
from finetune_worker.serving.api import application
from tests.support.jobs import ROOT
from tests.support.models import WHOLE_BLOCKS, save_adapter, save_tiny_model

QUESTION, LENGTH = [{"role": "user", "content": "save the pod"}], 12
# It ends turns with a token that the base does not stop at.
TEMPLATE = (
    "{{ greeting }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|start|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
ARGUMENTS, START, END = {"greeting": "Hello. "}, 256, 257


def served_answers(run_or_model, options=None, **parameters):
    """Gives each model's prompt, tokens and log-probabilities, by its name."""

    async def answer(client, name):
        reply = await client.chat.completions.create(
            model=name,
            messages=QUESTION,
            max_tokens=LENGTH,
            temperature=0,
            logprobs=True,
            extra_body={"return_token_ids": True},
            **parameters,
        )
        (choice,) = reply.choices
        return reply.prompt_token_ids, choice.token_ids, [each.logprob for each in choice.logprobs.content]

    async def ask(models):
        async with (
            TestServer(application(lambda: models, None)) as server,
            openai.AsyncOpenAI(base_url=str(server.make_url("/v1")), api_key="none") as client,
        ):
            return {model.id: await answer(client, model.id) async for model in client.models.list()}

    with open_models(str(run_or_model), options) as models:
        return asyncio.run(ask(models))


def generated(folder, base=None, arguments=(), **loading):
    model = AutoModelForCausalLM.from_pretrained(base or folder, dtype=torch.float32, **loading)
    model = PeftModel.from_pretrained(model, folder) if base else model
    prompt = AutoTokenizer.from_pretrained(
        folder if (folder / "tokenizer.json").exists() else base
    ).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=True, return_tensors="pt", **dict(arguments)
    )["input_ids"]
    settings = folder / "generation_config.json"
    stops = json.loads(settings.read_text())["eos_token_id"] if settings.exists() else END
    output = model.generate(
        input_ids=prompt, max_new_tokens=LENGTH, eos_token_id=stops, return_dict_in_generate=True, output_logits=True
    )
    logprobs = torch.cat(output.logits).log_softmax(1).max(1).values.tolist()
    return prompt[0].tolist(), output.sequences[0, prompt.shape[1] :].tolist(), pytest.approx(logprobs, abs=1e-4)


@pytest.fixture(scope="module")
def lora_run(make_trial):
    trial = make_trial(
        model={"chatTemplate": TEMPLATE, "chatTemplateArgs": ARGUMENTS},
        lora={"rank": 2, "alsoTrain": ["embed_tokens", "norm"]},
        training={"maxSteps": 2, "learningRate": 0.01},
        checkpoint={"everySteps": 1},
    )
    trial.finish()
    return trial.folder


@pytest.mark.slow
def test_a_run_is_served_as_it_was_trained_and_its_base_as_it_was_before(lora_run, tiny_model):
    expected = {"trial": generated(lora_run / "model", tiny_model(), ARGUMENTS), "base": generated(tiny_model())}
    assert served_answers(lora_run) == expected
    assert served_answers(lora_run / "model") == expected


@pytest.mark.slow
def test_the_trained_model_stops_at_its_templates_token_and_the_base_does_not(lora_run):
    answers = served_answers(lora_run, logit_bias={START: 100})
    assert (answers["trial"][1], answers["base"][1]) == ([START], [START] * LENGTH)


@pytest.mark.slow
def test_an_unfinished_run_is_served_from_its_newest_checkpoint(lora_run, tiny_model, tmp_path):
    run = shutil.copytree(lora_run, tmp_path / "going", ignore=shutil.ignore_patterns("model", "result.json", "*02-*"))
    assert export_run(str(run), str(tmp_path / "first"), ExportOptions(), tmp_path) == 1
    expected = generated(tmp_path / "first", tiny_model(), ARGUMENTS)
    assert served_answers(run)["going"] == expected
    assert served_answers(lora_run, ServeOptions(step=1))["trial"] == expected


@pytest.mark.slow
@pytest.mark.matrix
def test_a_run_in_a_bucket_is_served(lora_run, bucket, monkeypatch):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    bucket.put(lora_run, "team/trial")
    assert served_answers(f"{bucket.uri}/team/trial/") == served_answers(lora_run)
    assert served_answers(f"{bucket.uri}/team/trial", ServeOptions(1)) == served_answers(lora_run, ServeOptions(1))


@pytest.mark.slow
@pytest.mark.matrix
def test_a_run_without_an_adapter_needs_no_base_and_one_with_an_adapter_refuses_another(make_trial, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    whole, adapted = make_trial(base, training={"maxSteps": 1}), make_trial(base, lora={}, training={"maxSteps": 1})
    whole.finish()
    adapted.finish()
    moved = base.rename(tmp_path / "moved")
    save_tiny_model(base, seed=1)
    assert served_answers(whole.folder) == {"trial": generated(whole.folder / "model")}
    with pytest.raises(InvalidModel, match=r"is not the model that the run started from.*--model"):
        served_answers(adapted.folder)
    answers = served_answers(adapted.folder, ServeOptions(model=str(moved)))
    assert answers["trial"] == generated(adapted.folder / "model", moved)


@pytest.mark.slow
@pytest.mark.matrix
def test_an_adapter_that_was_trained_on_nf4_is_served_on_nf4(make_trial, tiny_model):
    base = tiny_model(**WHOLE_BLOCKS)
    trial = make_trial(base, model={"quantization": "nf4"}, lora={"rank": 2}, training={"maxSteps": 1})
    trial.finish()
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    quantized, plain = (generated(trial.folder / "model", base, quantization_config=each) for each in (nf4, None))
    first_logprob = served_answers(trial.folder)["trial"][2][0]
    assert abs(first_logprob - quantized[2].expected[0]) < abs(first_logprob - plain[2].expected[0]) / 3


def test_a_models_folder_is_served_under_its_name(tiny_model, monkeypatch):
    monkeypatch.chdir(tiny_model())
    assert served_answers(".") == {tiny_model().name: generated(tiny_model())}


def test_an_adapter_on_the_hub_is_served_on_the_commit_of_the_base_that_it_names(tiny_model, tmp_path, monkeypatch):
    adapter = save_adapter(tmp_path / "a1", tiny_model(), modules_to_save=["lm_head"])
    expected = {"org/adapter": generated(adapter, tiny_model()), "base": generated(tiny_model())}
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings |= {"base_model_name_or_path": "org/base", "revision": tiny_model().name}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    commits = {("org/adapter", "main"): adapter, ("org/adapter", "a1"): adapter}
    commits["org/base", tiny_model().name] = tiny_model()
    monkeypatch.setattr(hub, "download", lambda _section, name, revision, *_: commits[name, revision])
    assert served_answers("org/adapter") == expected


def test_a_base_without_a_template_chats_with_the_adapters(tiny_model, tmp_path):
    adapter = save_adapter(tmp_path / "base", tiny_model(template=None))
    AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(adapter)
    expected = {"base": generated(adapter, tiny_model()), "base-model": generated(tiny_model())}
    assert served_answers(adapter) == expected


def test_a_small_change_to_a_layer_that_an_adapter_saves_survives_half_precision(tiny_model, tmp_path):
    base = tiny_model(dtype=torch.bfloat16)
    adapter, before = save_adapter(tmp_path, base, modules_to_save=["lm_head"]), load_file(base / "model.safetensors")
    tensors, head = load_file(adapter / "adapter_model.safetensors"), before["model.embed_tokens.weight"].float()
    save_file(tensors | {"base_model.model.lm_head.weight": head * 1.001}, adapter / "adapter_model.safetensors")
    files = ModelFiles(base, "base", adapter=ModelFiles(adapter, "adapter"))
    loaded = load_model(model_spec_of(files), torch.bfloat16, torch.device("cpu")).lm_head.weight
    assert (loaded / head).mean().item() == pytest.approx(1.001, abs=2e-4)


@pytest.mark.parametrize(
    ("given", "options", "error", "message"),
    [
        ("./missing", {}, WrongArgument, "There is no folder ./missing"),
        ("empty", {}, WrongArgument, "empty has no run.json, config.json or adapter_config.json"),
        ("orphan/adapter_config.json", {}, WrongArgument, "is a file"),
        ("orphan", {"step": 1}, WrongArgument, "orphan is not a run folder"),
        ("orphan", {}, InvalidModel, "there is no folder /gone/base. Name the base model's folder with --model"),
        ("damaged", {}, InvalidModel, "adapter_config.json of .*damaged is damaged"),
    ],
)
def test_what_cannot_be_served_is_explained(tmp_path, monkeypatch, given, options, error, message):
    monkeypatch.chdir(tmp_path)
    for folder, settings in {
        "empty": "",
        "orphan": '{"base_model_name_or_path": "/gone/base"}',
        "damaged": "{",
    }.items():
        (tmp_path / folder).mkdir()
        if settings:
            (tmp_path / folder / "adapter_config.json").write_text(settings)
    with pytest.raises(error, match=message):
        served_answers(given, ServeOptions(**options))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "example.invalid"])
def test_a_host_beyond_loopback_is_refused_without_a_key_before_anything_is_opened(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It began to listen."))
    with pytest.raises(WrongArgument, match="needs a key"):
        serve("./missing", host=host, api_key="", on_ready=print)


def test_a_port_in_use_is_reported_before_anything_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(WrongArgument, match=r"is in use.*--port"):
        serve("./missing", port=taken.getsockname()[1], on_ready=print)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_ends_it_while_it_loads_and_while_it_serves(tiny_model, monkeypatch, number):
    answers, askers = [], []

    def ask_and_signal(url, names):
        try:
            with openai.OpenAI(base_url=url, api_key="key") as client:
                answers.append(client.completions.create(model=names[0], prompt="a", max_tokens=2, temperature=0))
        finally:
            os.kill(os.getpid(), number)

    def on_ready(*ready):
        askers.append(threading.Thread(target=ask_and_signal, args=ready))
        askers[0].start()

    serve(str(tiny_model()), port=0, api_key="key", on_ready=on_ready)
    askers[0].join()
    assert answers[0].usage.completion_tokens == 2
    assert "sampler" not in [thread.name for thread in threading.enumerate()]

    monkeypatch.setattr("finetune_worker.commands.served_models.load_model", lambda *_: signal.raise_signal(number))
    serve(str(tiny_model()), port=0, on_ready=lambda *_: pytest.fail("It went on."))


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["finished", "sft", "dpo", "grpo"])
def test_a_run_of_the_first_release_is_served_as_it_exports(tmp_path, name):
    run = shutil.copytree(ROOT / "tests/releases/v1/recorded/storage", tmp_path / "storage") / name
    export_run(str(run), str(tmp_path / "export"), ExportOptions(merge=True, dtype="fp32"), tmp_path)
    arguments = json.loads((run / "run.json").read_text())["spec"]["model"].get("chatTemplateArgs", {})
    assert served_answers(run)[name] == generated(tmp_path / "export", arguments=arguments)
