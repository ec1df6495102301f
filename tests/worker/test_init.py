"""`finetune init` prints a job that passes `finetune check`, and says what it has guessed."""

import csv
import gzip
import io
import json
import subprocess
import sys
from dataclasses import dataclass

import pyarrow as pa
import pytest
import yaml
from pyarrow import parquet
from typer.testing import CliRunner

from finetune_client import bounded_yaml
from finetune_client.cli.main import app
from finetune_worker.commands.starter import survey
from tests.support.cases import in_matrix
from tests.support.command import FINETUNE
from tests.support.models import byte_tokenizer
from tests.support.reading import lines
from tests.support.workbooks import workbook

TEAMS = ("billing", "support", "sales")
TICKETS = [(f"Ticket {number}, which is about {TEAMS[number % 3]}", TEAMS[number % 3]) for number in range(30)]
PROSE = "This answer goes on for a good deal longer than any label or short reply would. "
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]}


def first(count, cases):
    """Leaves all but the first few cases to the matrix."""
    return [(pytest.param if index < count else in_matrix)(*case, id=str(index)) for index, case in enumerate(cases)]


def table(header, rows=TICKETS, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([header, *rows])
    return text.getvalue()


def each(make):
    return lines(*(make(ticket, team) for ticket, team in TICKETS))


def turns(ticket, team=None):
    return [{"role": "user", "content": ticket}, *([{"role": "assistant", "content": team}] if team else [])]


def as_parquet(**columns):
    parquet.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


@dataclass
class Proposed:
    spec: dict
    stdout: str
    stderr: str
    checked: dict

    @property
    def source(self):
        return {name: value for name, value in self.spec["data"]["train"][0].items() if name != "path"}

    @property
    def metrics(self):
        return [metric["name"] for metric in self.spec.get("evaluation", {}).get("metrics", [])]

    @property
    def first_row(self):
        return byte_tokenizer().decode(self.checked["samples"][0]["sequences"][0]["ids"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def put(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def init(folder, tiny_model):
    def init(name, content=None, *arguments, model=None, save_as="job.yaml"):
        if content is not None:
            put(folder, name, content)
        result = run("init", name, "--model", model or tiny_model(max_position_embeddings=1024), *arguments)
        assert result.exit_code == 0, result.stderr
        put(folder, save_as, result.stdout_bytes)
        checked = run("check", save_as, "-o", "json")
        assert checked.exit_code == 0, result.stdout + checked.stderr
        (job,) = bounded_yaml.parse(result.stdout_bytes)
        # kubectl reads YAML 1.1, as PyYAML does.
        assert yaml.safe_load(result.stdout_bytes) == job
        return Proposed(job["spec"], result.stdout, result.stderr, json.loads(checked.stdout))

    return init


def test_a_table_of_labels_gets_held_out_rows_and_exact_match(folder):
    put(folder, "Help Desk_2024.csv", table(("id", "ticket", "team"), [(n, *row) for n, row in enumerate(TICKETS)]))
    result = run("init", "Help Desk_2024.csv")
    assert yaml.safe_load(result.stdout) == {
        "apiVersion": "finetune.dev/v1alpha1",
        "kind": "FineTuneJob",
        "metadata": {"name": "help-desk-2024"},
        "spec": {
            "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            "data": {
                "train": [{"path": "Help Desk_2024.csv", "columns": {"prompt": "ticket", "completion": "team"}}],
                "evalFraction": 0.2,
            },
            "lora": {},
            "training": {"epochs": 10, "batchSize": 4, "learningRate": 0.001},
            "evaluation": {"metrics": [{"name": "exactMatch"}], "maxNewTokens": 8},
        },
    }
    guess = "Guessed the columns: 'ticket' as the prompt, 'team' as the answer."
    assert result.stdout.startswith(f"# {guess}\n")
    assert guess in result.stderr


@pytest.mark.parametrize(
    ("content", "method", "metrics"),
    [
        (each(lambda ticket, team: {"messages": turns(ticket, PROSE)}), "sft", []),
        (each(lambda ticket, team: {"prompt": ticket, "completion": team, "id": 1}), "sft", ["exactMatch"]),
        (each(lambda ticket, team: {"instruction": "Sort.", "input": ticket, "output": team}), "sft", ["exactMatch"]),
        (each(lambda ticket, team: {"prompt": ticket, "completion": '{"a": 1}'}), "sft", ["jsonMatch", "validJson"]),
        (each(lambda ticket, team: {"messages": [*turns(ticket), CALL]}), "sft", ["toolCallMatch"]),
        (each(lambda ticket, team: {"prompt": ticket, "chosen": team, "rejected": "no"}), "dpo", []),
        (each(lambda ticket, team: {"prompt": ticket}), "grpo", []),
        (each(lambda ticket, team: {"messages": turns(ticket)}), "grpo", []),
        (each(lambda ticket, team: {"text": ticket + PROSE * 5, "source": team, "url": "http://a/b"}), "sft", []),
    ],
    ids=["chats", "completions", "alpaca", "json", "tools", "pairs", "prompts", "open-chats", "documents"],
)
def test_a_known_format_is_no_guess(init, content, method, metrics):
    job = init("rows.jsonl", content)
    assert (job.spec.get("method", "sft"), job.metrics) == (method, metrics)
    assert ("columns" in job.source, "Guessed" in job.stdout + job.stderr) == (False, False)
    assert (job.checked["rows"] + job.checked.get("evalRows", 0), job.checked["skipped"]) == (30, 0)


@pytest.mark.parametrize(
    ("make", "columns"),
    first(
        3,
        [
            (lambda ticket, team: {"text": ticket, "label": team}, {"prompt": "text", "completion": "label"}),
            (
                lambda ticket, team: {"label": TEAMS.index(team), "label_text": team, "Sentence": ticket},
                {"prompt": "Sentence", "completion": "label_text"},
            ),
            (
                lambda ticket, team: {"Abteilung": team, "Datum": "1.2.2024", "Anliegen": ticket},
                {"prompt": "Anliegen", "completion": "Abteilung"},
            ),
            (lambda ticket, team: {"en": ticket, "de": f"Das {ticket}"}, {"prompt": "en", "completion": "de"}),
            (
                lambda ticket, team: {"instruction": ticket, "context": ticket, "response": PROSE, "category": team},
                {"instruction": "instruction", "input": "context", "output": "response"},
            ),
            (
                lambda ticket, team: {"system": "Sort.", "question": ticket, "answer": team},
                {"prompt": "question", "completion": "answer", "system": "system"},
            ),
            (lambda ticket, team: {"dialog": turns(ticket, team)}, {"messages": "dialog"}),
            (
                lambda ticket, team: {
                    "request": {"messages": turns(ticket)},
                    "response": {"choices": [{"message": turns(ticket, team)[1]}]},
                },
                {"prompt": "request.messages", "completion": "response.choices.0.message"},
            ),
            (
                lambda ticket, team: {"question": ticket, "good_answer": team, "bad_answer": "no"},
                {"prompt": "question", "chosen": "good_answer", "rejected": "bad_answer"},
            ),
            (
                lambda ticket, team: {"question": ticket, "chosen": team, "rejected": "no"},
                {"prompt": "question", "chosen": "chosen", "rejected": "rejected"},
            ),
            (lambda ticket, team: {"question": ticket}, {"prompt": "question"}),
            (lambda ticket, team: {"story": ticket + PROSE}, {"text": "story"}),
        ],
    ),
)
def test_other_columns_are_guessed_and_named(init, make, columns):
    job = init("rows.jsonl", each(make))
    assert job.source["columns"] == columns
    assert all(repr(name) in job.stderr for name in columns.values())


@pytest.mark.parametrize(
    ("make", "arguments", "columns"),
    first(
        2,
        [
            (
                lambda ticket, good: {"Question": ticket, "Reply": PROSE, "Thumbs up": "TRUE" if good else "FALSE"},
                (),
                {"prompt": "Question", "completion": "Reply", "label": "Thumbs up"},
            ),
            (lambda ticket, good: {"prompt": ticket, "completion": PROSE, "label": good}, (), None),
            (lambda ticket, good: {"instruction": ticket, "output": PROSE, "kto_tag": good}, (), None),
            (lambda ticket, good: {"messages": turns(ticket, PROSE), "vote": good or -1}, (), {"label": "vote"}),
            (
                lambda ticket, good: {"log": turns(ticket, PROSE), "feedback": {"rating": "up" if good else "down"}},
                (),
                {"messages": "log", "label": "feedback.rating"},
            ),
            (
                lambda ticket, good: {"Frage": ticket, "Antwort": PROSE, "label": int(good)},
                ("--prompt", "Frage", "--completion", "Antwort"),
                {"prompt": "Frage", "completion": "Antwort", "label": "label"},
            ),
        ],
    ),
)
def test_rated_answers_get_kto_with_weights_that_balance_them(init, make, arguments, columns):
    job = init("rows.jsonl", each(lambda ticket, team: make(ticket, team != "sales")), *arguments)
    assert (job.spec["method"], job.spec["kto"], job.metrics) == ("kto", {"undesirableWeight": 2}, [])
    assert job.source.get("columns") == columns
    assert (job.checked["rows"], job.checked["warnings"]) == (30, [])


@pytest.mark.parametrize(
    "make",
    [
        lambda ticket, good: {"text": ticket, "label": int(good), "label_text": "kind" if good else "rude"},
        lambda ticket, good: {"sentence1": ticket, "sentence2": PROSE + ticket, "label": int(good)},
        lambda ticket, good: {"prompt": ticket, "completion": PROSE, "label": True},
        lambda ticket, good: {"prompt": ticket, "completion": PROSE, "thumbs_down": good},
    ],
)
def test_a_class_to_predict_and_other_flags_are_not_taken_for_ratings(folder, make):
    put(folder, "rows.jsonl", each(lambda ticket, team: make(ticket, team != "sales")))
    assert "method" not in yaml.safe_load(run("init", "rows.jsonl").stdout)["spec"]


HEADER = ("Customer text", "Team")


@pytest.mark.parametrize(
    ("name", "content", "arguments"),
    first(
        2,
        [
            ("a.csv", "Tickets, by team, in March\n\n" + table(HEADER, separator=";"), ()),
            ("a.tsv", table(HEADER, separator="\t").encode("utf-16"), ("--encoding", "utf-16")),
            ("a.txt", table(HEADER, separator="\t"), ()),
            ("a.csv.gz", gzip.compress(table(HEADER).encode("utf-8-sig")), ()),
            ("a.json", json.dumps([dict(zip(HEADER, row, strict=True)) for row in TICKETS], indent=1), ()),
            ("a.xlsx", workbook(["March"], *map(list, [HEADER, *TICKETS])), ()),
            (
                "a.parquet",
                as_parquet(**dict(zip(HEADER, zip(*TICKETS, strict=True), strict=True)), blob=[b"\xff"] * 30),
                (),
            ),
        ],
    ),
)
def test_each_type_of_file_gives_the_same_rows(init, name, content, arguments):
    job = init(name, content, *arguments)
    assert job.source["columns"] == {"prompt": "Customer text", "completion": "Team"}
    assert (job.checked["rows"], job.checked["evalRows"], job.checked["skipped"]) == (24, 6, 0)


def test_a_document_is_cut_into_rows(init):
    job = init("notes.md", "# Notes\n\n" + "".join(f"{number}. {PROSE}\n" for number in range(40)))
    assert (job.source, job.checked["longestSequence"]) == ({}, 512)


@pytest.mark.parametrize(
    "name",
    ["no", "{{ 7 * 7 }} {% x: #'\"\\ 質\x1b[2J\u2028", in_matrix("1e3", id="number"), in_matrix("a.b", id="dot")],
)
def test_a_columns_name_survives_yaml_and_jinja(init, name):
    rows = each(lambda ticket, team: {name: ticket, "size": 7, f"{name}!": {"team": team}})
    job = init("on: #1 'é'.jsonl", rows, "--prompt", name, "--prompt", "size", "--completion", f"{name}!")
    assert f"user\n{name}: Ticket " in job.first_row
    assert '\nsize: 7<|end|>\n<|start|>assistant\n{"team": "' in job.first_row
    guessed = init("rows.jsonl", each(lambda ticket, team: {name: ticket, "team": team}))
    assert guessed.source["columns"]["prompt"] == name
    assert "\x1b" not in guessed.stdout + guessed.stderr


def test_a_table_of_numbers_is_asked_about_as_a_whole(init):
    rows = [(number, number % 7, number / 2, TEAMS[number % 3]) for number in range(30)]
    job = init("rows.csv", table(("id", "width", "petal length", "species"), rows))
    assert job.source["templates"]["prompt"].count("{{") == 2
    assert job.source["columns"] == {"completion": "species"}


@pytest.mark.parametrize("save_as", ["job.yaml", "data/job.yaml"])
def test_the_job_may_be_saved_here_or_beside_the_data(init, save_as):
    assert init("data/rows.csv", table(HEADER), save_as=save_as).checked["rows"] == 24


def test_a_folders_test_file_is_held_out(init, folder):
    put(folder, "data/train.csv", table(HEADER, TICKETS[:20]))
    put(folder, "data/test.csv", table(HEADER, TICKETS[20:]))
    put(folder, "data/README.md", "About.")
    job = init("data")
    assert (job.checked["rows"], job.checked["evalRows"], job.metrics) == (20, 10, ["exactMatch"])


def test_rows_that_would_fail_the_job_are_skipped_and_pointed_out(init):
    job = init("rows.csv", table(HEADER, [*TICKETS, ("No team", ""), ("Long " * 300, "sales"), ("A", "b<|end|>")]))
    assert job.checked["skipped"] == 3
    assert "Invalid rows are skipped (2). The first is rows.csv, line 32: the completion is empty" in job.stderr


def test_a_label_may_be_named_like_its_column(init):
    rows = [(ticket, "spam" if team == "sales" else "ham") for ticket, team in TICKETS]
    assert init("rows.csv", table(("text", "spam"), rows)).source["columns"] == {"prompt": "text", "completion": "spam"}


def test_the_current_folders_files_are_listed_so_that_runs_do_not_count_as_data(init, folder):
    put(folder, "rows.csv", table(HEADER))
    put(folder, "runs/job/run.json", "{}")
    put(folder, "runs/job/metrics.jsonl", '{"step": 1}')
    assert [source["path"] for source in init(".").spec["data"]["train"]] == ["rows.csv"]


def test_rows_beyond_those_that_are_looked_at_cannot_fail_the_job(init, monkeypatch):
    monkeypatch.setattr(survey, "_MAX_ROWS", 20)
    job = init("rows.csv", table(HEADER, [*TICKETS, ("No team", ""), ("Long " * 300, "sales")]))
    assert (job.checked["skipped"], "Only the first 20 rows" in job.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.matrix
def test_a_job_that_is_saved_in_another_folder_has_an_absolute_path(folder):
    put(folder, "rows.csv", table(HEADER))
    for name, path in {"job.yaml": "rows.csv", "jobs/job.yaml": str(folder / "rows.csv")}.items():
        put(folder, name, "")
        with (folder / name).open("w") as file:
            subprocess.run([FINETUNE, "init", "rows.csv"], stdout=file, check=True)
        assert yaml.safe_load((folder / name).read_text())["spec"]["data"]["train"][0]["path"] == path


def test_a_model_without_a_template_gets_one_for_chats(init, tiny_model):
    job = init("rows.jsonl", each(lambda *row: {"messages": turns(*row)}), model=tiny_model(template=None))
    assert job.spec["model"]["chatTemplateFrom"] == {"builtin": "chatml"}


def test_a_single_row_is_not_held_out(init):
    assert "evaluation" not in init("rows.csv", table(("question", "answer"), TICKETS[:1])).spec


@pytest.mark.parametrize(
    ("content", "arguments", "code", "words"),
    [
        (None, (), 1, "rows.csv: there is no such file"),
        ("", (), 1, "has no rows"),
        ("question,answer\n", (), 1, "has no rows"),
        (table(TICKETS[0]), (), 1, "the first line looks like a row"),
        (table(HEADER).encode("utf-16"), (), 1, "Set --encoding to the file's"),
        (table(HEADER, [*TICKETS, ("Café", "sales")]).encode("cp1252"), (), 1, "Set --encoding to the file's"),
        ("id,date\n1,2024-01-01\n2,2024-01-02\n", (), 1, "It has 'id', 'date'. Name the columns with --prompt"),
        (table(HEADER), ("--prompt", "txet", "--completion", "team"), 1, "no column 'txet'; it has 'Customer text'"),
        (table(HEADER), ("--completion", "team"), 2, "--completion needs --prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_no_job_is_printed_for_data_that_cannot_be_read(folder, content, arguments, code, words):
    if content is not None:
        put(folder, "rows.csv", content)
    result = run("init", "rows.csv", *arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    assert words in result.stderr


@pytest.mark.slow
@pytest.mark.matrix
def test_a_table_needs_no_extra_and_parquet_names_it(folder):
    put(folder, "rows.csv", table(HEADER))
    put(folder, "rows.parquet", b"PAR1\x15")
    program = (
        "import sys; sys.modules |= dict.fromkeys(['torch', 'transformers', 'pyarrow', 'huggingface_hub'])\n"
        "from finetune_client.cli.main import app; app()"
    )
    of_table, of_parquet = (
        subprocess.run([sys.executable, "-c", program, "init", name], capture_output=True, text=True)
        for name in ("rows.csv", "rows.parquet")
    )
    assert (of_table.returncode, "completion: Team" in of_table.stdout) == (0, True)
    assert (of_parquet.returncode, "extra: [worker]" in of_parquet.stderr) == (2, True)
