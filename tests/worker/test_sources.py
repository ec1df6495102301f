"""Folders, globs and buckets; mixtures and held-out rows; and what a run folder remembers of them."""

import hashlib
import json
import shutil
from collections import Counter

import pytest
import xxhash

from finetune_api.messages import Assignment
from finetune_api.spec import Spec
from finetune_worker.common.errors import InvalidData, RunMismatch
from finetune_worker.common.launch import Launch, NodeConfig
from finetune_worker.data.dataset import Dataset, held_out, stored_summary
from finetune_worker.models.files import ModelFiles
from finetune_worker.run import identity
from finetune_worker.storage.folder_store import FolderStore
from finetune_worker.trainer.opening import open_run
from tests.support.models import CHAT_TEMPLATE
from tests.support.reading import Reading, answers, chat, numbered

QUARTER = ["10", "11", "13", "14", "19", "25", "29", "36", "45", "47"]
TREE = {
    "d/b.csv": "prompt,completion\nn?,2\n",
    "d/a.jsonl": numbered(1),
    "d/more/c.jsonl": numbered(3),
    "d/notes.txt": "Not for training.",
    "d/README.md": "Nor is this.",
    "d/._a.jsonl": "\0",
    "d/.ipynb_checkpoints/a.jsonl": numbered(9),
    "dd/a.jsonl": numbered(4),
}
PATHS = {"d": "123", "d/": "123", "d/*.jsonl": "1", "d/**/*.jsonl": "13", "d*/[ab].*": "124", "d/more/c.jsonl": "3"}


@pytest.fixture
def read(tmp_path):
    return Reading(tmp_path)


@pytest.fixture
def tree(read):
    for name, content in TREE.items():
        read.put(name, content)


@pytest.mark.parametrize("path", PATHS)
def test_a_folder_or_a_glob_gives_its_files_in_order_of_name(read, tree, path):
    assert answers(read.prepare(path)) == answers(read.prepare(f"{read.folder}/{path}")) == list(PATHS[path])


def test_a_bucket_gives_the_same_rows_and_fingerprints(read, tree, bucket, monkeypatch):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    bucket.put(read.folder, "in")
    for path in PATHS:
        local = read.prepare(path), read.sources[0].fingerprint()
        assert (read.prepare(f"{bucket.uri}/in/{path}"), read.sources[0].fingerprint()) == local
    with pytest.raises(InvalidData, match="no file matches"):
        read.prepare(f"{bucket.uri}/in/*.parquet")


def test_the_other_files_of_a_folder_are_not_left_out_silently(read, tree):
    read.prepare("d")
    assert read.warnings == ["d: files that are not data are left out (2: README.md, notes.txt)."]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("x.jsonl", r"x\.jsonl: there is no such file.* Correct data\.eval\.0"),
        ("d/*.parquet", "no file matches"),
        ("sheets", "no file in this folder is data"),
        ("gs://bucket/a.jsonl", "from files, s3:// and hf://datasets/ only"),
        ("bad", r"^bad/deep/a\.jsonl, line 2: "),
    ],
)
def test_a_source_without_good_data_is_named(read, tree, path, words):
    read.put("sheets/a.numbers", "PK")
    read.put("bad/deep/a.jsonl", "\n{}")
    with pytest.raises(InvalidData, match=words):
        read.prepare("d", eval=[{"path": path}])


def test_sources_are_repeated_or_thinned_in_file_order(read):
    read.put("a.jsonl", numbered("a", "b"))
    read.put("n.jsonl", numbered(*range(10, 50)))
    rows = answers(read.prepare({"path": "a.jsonl", "repeat": 2}, {"path": "n.jsonl", "repeat": 0.25}))
    assert rows[:4] == list("abab")
    # These rows are pinned, because a later release may have to tokenize a run's data again.
    assert rows[4:] == QUARTER
    assert (read.counts.rows, read.summary.supervised_tokens) == (14, 4 * 2 + 10 * 3)
    assert Counter(Counter(read.prepare({"path": "n.jsonl", "repeat": 1.5})).values()) == {1: 20, 2: 20}
    assert len(read.prepare({"path": "a.jsonl", "repeat": 0.01})) == 1


def test_a_fraction_is_held_out_whatever_the_order_of_the_rows(read):
    train, held = read(numbered(*range(100)), evalFraction=0.1), read.held_out
    assert (len(train), len(held), read.counts.rows, read.counts.eval_rows) == (90, 10, 90, 10)
    assert sorted(answers(train + held), key=int) == list(map(str, range(100)))
    read(numbered(*reversed(range(100))), evalFraction=0.1)
    assert read.held_out == held[::-1]


@pytest.mark.parametrize("fraction", [0.001, 0.3, 0.999])
def test_no_copy_of_a_held_out_row_is_trained_on(read, fraction):
    read.put("a.jsonl", numbered(*range(20), *range(5)))
    read.put("b.csv", "prompt,completion\n" + "".join(f"n?,{number}\n" for number in range(10, 30)))
    train = read.prepare({"path": "a.jsonl", "repeat": 2.5}, "b.csv", evalFraction=fraction)
    assert train
    assert read.held_out
    assert not {*train} & {*read.held_out}
    assert len({*train, *read.held_out}) == 30


def test_one_row_cannot_be_split(read):
    with pytest.raises(InvalidData, match="at least two different rows"):
        read(numbered(1, 1), evalFraction=0.5)


def test_evaluation_sources_are_kept_apart_and_a_leak_is_pointed_out(read):
    read.put("eval.jsonl", numbered(2, 3) + "{}")
    assert answers(read(numbered(1, 2), eval=[{"path": "eval.jsonl"}], invalidRows="skip")) == ["1", "2"]
    assert answers(read.held_out) == ["2", "3"]
    assert read.counts.to_dict() == {"rows": 2, "skipped": 1, "truncated": 0, "evalRows": 2}
    assert read.warnings[0].startswith("Rows of data.eval are trained on too (1), of 2 ")
    assert "The first is eval.jsonl, line 1, which equals rows.jsonl, line 2." in read.warnings[0]
    read.put("eval.jsonl", "{}")
    with pytest.raises(InvalidData, match=r"All rows of data\.eval were skipped\. The first: eval\.jsonl, line 1"):
        read("{}\n" + numbered(1), eval=[{"path": "eval.jsonl"}], invalidRows="skip")


def test_a_leak_is_found_by_content_across_files_and_formats(read):
    read.put("a.jsonl", numbered(1, 2))
    read.put("b.csv", 'completion,prompt,id\n"3\n3",n?,7\n4,n?,8\n5,n?,9\n')
    read.put("eval.jsonl", "\n".join(chat("n?", answer) for answer in "954"))
    read.prepare("a.jsonl", "b.csv", eval=[{"path": "eval.jsonl"}])
    (warning,) = read.warnings
    assert "too (2), of 3 " in warning
    assert "eval.jsonl, line 2, which equals b.csv, line 5." in warning


def test_data_without_its_list_of_rows_counts_as_missing(read):
    read(numbered(1, 2), evalFraction=0.5)
    assert stored_summary(read.store, read.key) == read.summary
    read.store.remove(f"data/{read.key}-train.npy")
    assert stored_summary(read.store, read.key) is None


@pytest.fixture
def opening(read, tiny_model, tmp_path):
    """Opens one run folder, each time as a new job."""
    read.put("a.jsonl", numbered(1, 2))
    store, jobs = FolderStore(tmp_path / "job"), iter(range(100))

    def opening(model=None, run_id=None, **data):
        model = {"path": str(tiny_model()), **(model or {})}
        spec = Spec.model_validate({"model": model, "data": {"train": [{"path": "a.jsonl"}], **data}})
        assignment = Assignment(order="run", job_name="job", job_uid=str(next(jobs)), run_id=run_id)
        return open_run(Launch(assignment, spec, NodeConfig(tmp_path, read.folder, tmp_path / "cache", True), 0), store)

    opening.store = store
    return opening


def test_the_template_and_its_arguments_are_part_of_the_datas_key(opening):
    template = {"chatTemplate": "{{ mood }}" + CHAT_TEMPLATE}
    runs = [opening(model) for model in ({}, template, {**template, "chatTemplateArgs": {"mood": "calm"}})]
    assert len({run.identity.data_key for run in runs}) == 3
    assert [run.data.longest_sequence for run in runs] == [23, 23, 27]


def test_a_sources_templates_encoding_and_raw_count_in_the_key_and_the_identity_unless_at_their_defaults(opening):
    def source(**fields):
        return [{"path": "a.jsonl", **fields}]

    plain = opening()
    assert opening(train=source(templates={}, encoding="utf-8", raw=False)).identity.data_key == plain.identity.data_key
    changes = ({"templates": {"prompt": "{{ prompt }}!"}}, {"encoding": "cp1252"}, {"raw": True})
    runs = [plain, *(opening(train=source(**change)) for change in changes)]
    assert len({run.identity.data_key for run in runs}) == 4
    identity.record(opening.store, plain.identity)
    for change in changes:
        with pytest.raises(RunMismatch, match=rf"data\.train\.0\.{next(iter(change))}"):
            opening(train=source(**change))


def test_a_folder_of_format_one_keeps_its_fingerprint_key_and_tokens(opening, read, tiny_model):
    run = opening()
    fingerprint = xxhash.xxh3_128_hexdigest(numbered(1, 2).encode())
    settings = hashlib.sha256(b'{"data": {"train": [{"path": "a.jsonl"}]}}').hexdigest()[:12]
    made_from = json.dumps([1, ModelFiles(tiny_model(), "").fingerprint(), [fingerprint], settings])
    key = hashlib.sha256(made_from.encode()).hexdigest()[:16]
    assert run.identity.data_fingerprints == [fingerprint]

    # A new run has another key than the first release gave it, and a recorded run keeps the one in its run.json.
    for suffix in ("arrow", "json"):
        opening.store.write(f"data/{key}.{suffix}", opening.store.read(f"data/{run.identity.data_key}.{suffix}"))
    spec = {"model": {"path": "base", "revision": "main"}, "data": {"train": [{"path": "a.jsonl"}]}}
    identity.record(opening.store, run.identity.model_copy(update={"spec": spec, "data_key": key}))
    shutil.rmtree(read.folder)
    again = opening(run_id=run.identity.run_id)
    assert again.identity.data_key == key
    assert (len(Dataset(opening.store, key)), held_out(opening.store, key, again.data)) == (2, None)


def test_evaluation_data_is_compared_by_what_it_holds(opening, read):
    for name, number in (("e.jsonl", 3), ("moved.jsonl", 3), ("other.jsonl", 4)):
        read.put(name, numbered(number))
    identity.record(opening.store, opening(eval=[{"path": "e.jsonl"}]).identity)
    assert opening(eval=[{"path": "moved.jsonl"}]).is_recorded
    with pytest.raises(RunMismatch, match=r"other\.jsonl \(data\.eval\.0\) is not what it was evaluated on"):
        opening(eval=[{"path": "other.jsonl"}])
    with pytest.raises(RunMismatch, match=r"data\.eval is a list of 1 there and \[\] here"):
        opening()


def test_a_mixture_of_formats_and_file_types_trains(make_trial, read):
    said = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    read.put("a.json", json.dumps([{"conversations": said}, {"instruction": "Add.", "input": "2+2", "output": 4}]))
    read.put("b.csv", "q;a\n1+1?;2\n" + "?" * 45 + ";nothing of this fits\n")
    read.put("c.txt", "x" * 100)
    sources = [{"path": "a.json", "repeat": 2}, {"path": "b.csv", "columns": {"prompt": "q", "completion": "a"}}]
    sources = [{**source, "path": str(read.folder / source["path"])} for source in (*sources, {"path": "c.txt"})]
    data = {"train": sources, "maxLength": 64, "overlong": "truncate", "shuffle": False}
    trial = make_trial(data=data, training={"maxSteps": 7, "batchSize": 1})
    assert trial.finish().report.data.to_dict() == {"rows": 7, "skipped": 1, "truncated": 0}
    assert [line["supervisedTokens"] for line in trial.metrics] == [6, 2, 6, 2, 2, 63, 37]
