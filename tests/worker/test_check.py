"""`finetune check`, and the warnings that it shares with a run."""

import json
import re
import shutil
from unittest.mock import ANY

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from finetune_client.cli.main import app
from tests.support.jobs import manifest
from tests.support.models import CHAT_TEMPLATE, byte_tokenizer
from tests.support.reading import ROW, chat, numbered


@pytest.fixture
def check(tmp_path, tiny_model):
    def check(rows, *arguments, model=None, env=None, **spec):
        (tmp_path / "chats.jsonl").write_text(rows, encoding="utf-8")
        job = json.dumps(manifest(model={"path": str(tiny_model()), **(model or {})}, **spec), indent=1)
        (tmp_path / "job.yaml").write_bytes(job.replace("\n", "\r\n").encode("utf-8-sig"))
        return CliRunner().invoke(app, ["check", str(tmp_path / "job.yaml"), *arguments], env=env)

    return check


def test_json_has_the_counts_and_the_first_rows_in_file_order(check, tmp_path):
    settings = ("data.invalidRows=skip", "training.batchSize=2", "training.epochs=2")
    result = check("{}\n" + numbered(*range(5)), "--show=2", "-o", "json", *(f"--set={text}" for text in settings))
    tokenizer, found = byte_tokenizer(), json.loads(result.stdout)
    context = tokenizer.encode("<|start|>user\nn?<|end|>\n<|start|>assistant\n")
    targets = [tokenizer.encode(f"{number}<|end|>") for number in range(2)]
    assert found == {
        **{"rows": 5, "skipped": 1, "truncated": 0, "tokens": 115, "supervisedTokens": 10, "steps": 6},
        **{"longestSequence": 23, "warnings": [], "device": "cpu"},
        **dict.fromkeys(("memoryPerRankBytes", "saveBufferBytes", "checkpointBytes"), ANY),
        "strategy": {"type": "ddp", "precision": "fp32", "microBatchTokens": 640, "activationCheckpointing": "none"}
        | {"parallelism": dict.fromkeys(("tensor", "pipeline", "expert", "context"), 1)},
        "samples": [{"sequences": [{"ids": context + ids, "labels": [-100] * 21 + ids}]} for ids in targets],
    }
    assert "Skipped chats.jsonl, line 1" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chats.jsonl", "job.yaml"]


@pytest.mark.parametrize("lora", [None, {"rank": 8}])
def test_the_checkpoints_size_is_that_of_a_real_ones_tensors(check, make_trial, lora):
    trial = make_trial(lora=lora, training={"maxSteps": 1})
    trial.finish()
    stored = sum(tensor.nbytes for tensor in load_file(trial.checkpoints[0] / "rank-00000.safetensors").values())
    assert json.loads(check(ROW, "-o", "json", lora=lora).stdout)["checkpointBytes"] == stored


def test_the_estimate_is_shown_for_the_gpus_that_a_job_asks_for_and_the_memory_that_is_given(check):
    workers = {"resources": {"limits": {"nvidia.com/gpu": 2}}}
    roomy, tight = (check(ROW, "--memory", size, workers=workers).stdout for size in ("80Gi", "1GB"))
    assert re.search(
        r"Memory per rank +1.5 GiB\n.*\nCheckpoint size +0.3 MiB\n\nOn GPUs it would run ddp in bf16", roomy
    )
    assert ("does not fit" in roomy, "does not fit" in tight) == (False, True)
    assert check(ROW, "--memory", "lots").exit_code == 2


def test_supervised_text_is_coloured_or_else_bracketed(check):
    plain = check(ROW, env={"FORCE_COLOR": None, "TTY_COMPATIBLE": None}).stdout
    assert "Row 1: 28 tokens, 5 supervised\n<|start|>user\n2+2?<|end|>\n<|start|>assistant\n⟦four<|end|>⟧\n" in plain
    coloured = check(ROW, env={"FORCE_COLOR": "1", "NO_COLOR": None, "TERM": "xterm"}).stdout
    assert "assistant\n\x1b[32mfour<|end|>\x1b[0m\n" in coloured


def test_a_row_is_neither_markup_nor_terminal_control(check):
    text = "[/red] [bold]:smile: \x1b[2J\r\x9b\u202e"
    rows = f"{chat(text, text)}\n{chat('a', 'b', m1={'role': text})}"
    result = check(rows, "--set=data.invalidRows=skip", env={"FORCE_COLOR": None, "TTY_COMPATIBLE": None})
    assert result.stdout.count(r"[/red] [bold]:smile: \x1b[2J\r\x9b\u202e") == 2
    assert not {*"\x1b\r\x9b\u202e"} & {*result.stdout, *result.stderr}


@pytest.mark.parametrize(
    ("rows", "setting", "code", "words"),
    [
        (f"{ROW}\n{{", "training.seed=1", 1, "InvalidData: chats.jsonl, line 2: "),
        (ROW, "data.train.0.path=gone", 1, "InvalidData: gone: there is no such file"),
        (ROW, "model.path=gone", 1, "InvalidModel: model.path gone"),
        (ROW, "model.chatTemplate='{% if %}'", 1, "is not valid Jinja"),
        (ROW, "data.overlong=cut", 2, "data.overlong"),
    ],
)
def test_the_exit_code_tells_a_bad_job_file_from_bad_data(check, rows, setting, code, words):
    result = check(rows, "--set", setting, "-o", "json")
    assert (result.exit_code, result.stdout) == (code, "")
    assert words in result.stderr


def test_the_weights_are_not_loaded(check, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "model.safetensors").write_text("not weights")
    assert check(ROW, model={"path": str(folder)}, lora={}).exit_code == 0


def warnings(check, model, **spec):
    result = check(ROW, "-o", "json", model=model, **spec)
    found = json.loads(result.stdout)["warnings"]
    assert all(f"Warning: {warning}" in result.stderr for warning in found)
    return [warning for warning in found if "vLLM" not in warning]


def test_a_base_model_whose_head_is_frozen_may_not_learn_a_new_templates_stop_token(check, tiny_model):
    swapped = CHAT_TEMPLATE.replace("<|start|>", "#").replace("<|end|>", "<|start|>")
    base = {"path": str(tiny_model(template=None)), "chatTemplate": swapped}
    (warning,) = warnings(check, base, lora={})
    assert "may not learn to stop at <|start|>" in warning
    assert "lora.alsoTrain" in warning
    assert not warnings(check, base)
    assert not warnings(check, base, lora={"alsoTrain": ["lm_head"]})
    assert not warnings(check, base, lora={"alsoTrain": ["embed_tokens"]})
    assert not warnings(check, {**base, "chatTemplate": CHAT_TEMPLATE}, lora={})


@pytest.mark.parametrize("like_its_neighbour", [False, True])
def test_an_untrained_row_of_the_head_is_noticed(check, tiny_model, tmp_path, like_its_neighbour):
    folder = shutil.copytree(tiny_model(tie_word_embeddings=False), tmp_path / "model")
    assert not warnings(check, {"path": str(folder)}, lora={})
    weights, stop = load_file(folder / "model.safetensors"), byte_tokenizer().eos_token_id
    weights["lm_head.weight"][stop] = weights["lm_head.weight"][stop + 1] * like_its_neighbour
    save_file(weights, folder / "model.safetensors")
    (warning,) = warnings(check, {"path": str(folder)}, lora={"alsoTrain": ["embed_tokens"]})
    assert "stop at <|end|>: its row in the output head looks untrained" in warning


def test_an_adapter_that_cannot_be_built_is_an_error(check):
    result = check(numbered(1), lora={"targets": ["nope"]})
    assert (result.exit_code, "no projection named nope" in result.stderr) == (1, True)


def test_it_shows_each_rows_label_and_their_balance(check):
    rows = "".join(f"{json.dumps(json.loads(ROW) | {'label': label})}\n" for label in ("FALSE", 1, True, "true"))
    result = check(rows, method="kto")
    assert "Row 1: 28 tokens, 5 supervised, label false" in result.stdout
    assert "The label rates what is ⟦like this⟧." in result.stdout
    assert "Labels: 3 desirable and 1 undesirable (75% desirable)." in result.stdout
    assert "undesirableWeight: 3}" in result.stderr
    found = json.loads(check(rows, "-o", "json", method="kto", kto={"undesirableWeight": 3}).stdout)
    assert ([sample["label"] for sample in found["samples"]], found["warnings"]) == ([False, True, True], [])


def test_the_estimate_counts_a_teacher_and_a_missing_one_is_named(check, tiny_model, tmp_path):
    def checked(teacher):
        return check(ROW, "-o", "json", method="distill", distill={"teacher": {"path": str(teacher)}})

    teachers = [tiny_model(num_hidden_layers=layers) for layers in (2, 5)]
    small, large = (json.loads(checked(teacher).stdout)["memoryPerRankBytes"] for teacher in teachers)
    sizes = [sum(each.nbytes for each in load_file(teacher / "model.safetensors").values()) for teacher in teachers]
    assert large - small == sizes[1] - sizes[0]
    assert "distill.teacher.path" in checked(tmp_path / "absent").stderr
