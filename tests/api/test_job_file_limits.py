"""No job file or --set takes much memory or gives a traceback, and no command passes an escape code on."""

import json
import logging
import random
import sys
import warnings

import pytest
from typer.testing import CliRunner

from finetune_client import bounded_yaml
from finetune_client.cli.job_file import JobFileError, load_job
from finetune_client.cli.main import app
from finetune_client.cli.safe_output import EscapingTyper
from finetune_client.display import Display
from finetune_operator.lifecycle.decision import Event
from finetune_worker.common.launch import configure_logging
from tests.api.test_job_file import JOB

ESCAPE, SPELLED = "\x1b]0;title\x07\x9b2J", r"\x1b]0;title\x07\x9b2J"


@pytest.fixture
def load(tmp_path):
    def load(text=JOB, *overrides):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(tmp_path / "job.yaml", list(overrides))

    return load


def chained(first, next_of, count):
    """Returns a list in which each item uses the one before it through an alias."""
    return f"[&a0 {first}, {', '.join(f'&a{n + 1} ' + next_of.replace('*', f'*a{n}') for n in range(count))}]"


REFUSED = {
    "multiplying aliases": (chained("[x]", "[*, *, *, *]", 30), "more than 50,000 values"),
    "multiplying merges": (chained("{k: x}", "{<<: [*, *, *, *]}", 30), "more than 50,000 values"),
    "aliases of a long text": (chained("x" * 10_000, "[*, *, *, *]", 7), "more than 33,554,432 characters"),
    "cyclic list": ("&a [*a]", r"the alias \*a is inside the value that it names"),
    "cyclic merge": ("&a {<<: *a}", r"the alias \*a is inside"),
    "deep": ("{a: " * 5000 + "}" * 5000, "nested more than 64 deep"),
    "deep through aliases": (chained("x", "[[[[*]]]]", 20), "nested more than 64 deep"),
    "long number": ("0x" + "f" * 5000, "a number has more than 100 digits"),
    "template without quotes": ("{{ text }}", "needs quotes"),
    "half a character": (r'"\ud800"', "cannot be read as str"),
    "beyond Unicode": (r'[a, b, "\UFFFFFFFF"]', "not valid YAML"),
    "no boolean": ("!!bool maybe", "cannot be read as bool"),
    "no integer": ("!!int ''", "cannot be read as int"),
    "set": ("!!set {a}", "could not determine a constructor"),
    "control character": ("\x1b", "not valid YAML in UTF-8"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_value_past_the_limits_is_refused_by_its_line(load, kind):
    value, words = REFUSED[kind]
    with pytest.raises(JobFileError, match=f"job.yaml, line 9: .*{words}"):
        load(f"{JOB}  lora: {value}\n")
    with pytest.raises(JobFileError, match=f"--set lora, line 1: .*{words}"):
        load(JOB, f"lora={value}")


def test_aliases_merges_and_jsons_escapes_work(load):
    arguments = r'{a: &a {b: 1}, c: {<<: *a, d: *a}, e: "\ud83d\ude00", f: !!binary Yf8=}'
    found = load(JOB, f"model.chatTemplateArgs={arguments}").spec.model.chat_template_args
    assert found == {"a": {"b": 1}, "c": {"b": 1, "d": {"b": 1}}, "e": "😀", "f": "a\ufffd"}


def test_the_deepest_job_reaches_a_worker(load):
    depth = bounded_yaml.MAX_DEPTH
    spec = load(JOB, f"model.chatTemplateArgs{'.a' * (depth - 2)}={'[' * depth}{']' * depth}").spec
    assert type(spec).model_validate_json(spec.to_json()) == spec


@pytest.mark.parametrize(
    ("text", "override", "words"),
    [
        ("#" * 2**22, "suspend=false", "line 1: a job file may have at most 3 MiB"),
        (f"%YAML 1.9\n---\n{JOB}", "suspend=false", r"line \d: not valid YAML"),
        (JOB, f"{'a.' * 5000}a=1", "the path has more than 64 parts"),
        (JOB, f"data.train.{'9' * 5000}.path=a", "expected an index from 0 to 1"),
        (JOB, f"lora={json.dumps({f'k{n}': 1 for n in range(60)})}", "and 10 more"),
    ],
    ids=["large", "version", "long path", "long index", "many problems"],
)
def test_a_file_or_path_past_the_limits_is_refused(load, text, override, words):
    with pytest.raises(JobFileError, match=words):
        load(text, override)


PIECES = [
    *"[]{}:,-?|>'\"#%\n\t\0\x85",
    *("&a ", "*a ", "<<: ", "? ", "- ", ": ", "\n  ", "---\n", "~", "=", ".inf", "0o9", "1_", "-_", "\\", "\\x"),
    *(f"!!{tag} " for tag in ("int", "float", "bool", "null", "binary", "str", "seq", "map", "merge", "omap")),
]


def mutated(text, draw):
    for _ in range(draw.randint(1, 4)):
        starts = [at + 1 for at, letter in enumerate(text) if letter == " "]
        at = draw.choice(starts) if starts and draw.random() < 0.7 else draw.randrange(len(text) + 1)
        text = text[:at] + draw.choice(PIECES) + text[at + draw.choice([0, 0, 1, 5]) :]
    return text


def test_a_damaged_job_file_is_a_job_or_is_refused(load):
    outcomes = set()
    for seed in range(200):
        try:
            outcomes.add(json.loads(load(mutated(JOB, random.Random(seed))).to_json())["kind"])
        except JobFileError:
            outcomes.add("refused")
    assert outcomes == {"FineTuneJob", "refused"}


@pytest.mark.parametrize(
    "arguments",
    [["run", "@"], ["check", "@"], ["plot", "@", "--to", "@"], ["doctor", "--engine", "@"], ["run", "a", "@"]],
    ids=" ".join,
)
def test_a_refusal_spells_out_escape_codes(arguments):
    result = CliRunner().invoke(app, [ESCAPE if argument == "@" else argument for argument in arguments], color=True)
    assert result.exit_code == 2
    assert "title" in result.stderr
    assert not any(code in result.stderr for code in ("\x1b]", "\x07", "\x9b"))


def test_a_runs_events_and_logs_spell_out_escape_codes(capsys):
    display = Display()
    display.output(ESCAPE)
    display.event(Event("Failed", ESCAPE))
    assert capsys.readouterr().err == f"{SPELLED}\nFailed: {SPELLED}\n"


def test_a_workers_log_spells_out_escape_codes(capsys, monkeypatch):
    logger = logging.getLogger("finetune_worker")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    configure_logging("rank", logger.level)
    logger.error("%s", ESCAPE, exc_info=ValueError(ESCAPE))
    assert capsys.readouterr().err.endswith(f"ERROR {SPELLED}\nValueError: {SPELLED}\n")


def test_libraries_and_tracebacks_spell_out_escape_codes(capsys, caplog, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    failing = EscapingTyper()

    @failing.command()
    def fail():
        logging.getLogger("library").error("%s", ESCAPE, exc_info=ValueError(ESCAPE))
        warnings.warn(ESCAPE, stacklevel=1)
        raise ValueError(ESCAPE)

    with pytest.raises(SystemExit, match="1"):
        failing([])
    assert f"{SPELLED}\nValueError: {SPELLED}" in caplog.text
    printed = capsys.readouterr().err
    assert f"UserWarning: {SPELLED}" in printed
    assert printed.endswith(f"ValueError: {SPELLED}\n")
