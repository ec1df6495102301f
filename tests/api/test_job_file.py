import pytest

from finetune_client.cli.job_file import JobFileError, load_job
from tests.support.jobs import ROOT

JOB = """\
apiVersion: finetune.dev/v1alpha1
kind: FineTuneJob
metadata: {name: job, labels: {team: a}}
spec:
  model: {name: org/model, revision: 2024-06-01}
  data:
    train: [{path: "数.jsonl"}]
  training: {learningRate: 1e-4}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=JOB, encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return load_job(tmp_path / "job.yaml", list(overrides)).spec

    return load


def test_values_mean_what_they_do_to_kubectl(load):
    assert (load().training.learning_rate, load().model.revision) == (1e-4, "2024-06-01")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (JOB.replace("\n", "\r\n"), "utf-8-sig"),
        (JOB, "utf-16"),
        (f"---\nkind: ConfigMap\n---\n{JOB}---\n", "utf-8"),
        (f"{JOB}status: {{phase: Succeeded}}\n", "utf-8"),
    ],
    ids=["windows", "utf-16", "among other objects", "with a status"],
)
def test_a_file_as_people_save_it_gives_the_same_job(load, text, encoding):
    assert load(text=text, encoding=encoding) == load()


def test_set_reaches_into_lists_and_makes_blocks(load):
    spec = load("data.train.0.path=a=b", "data.train.1={path: c}", "lora.rank=4", "training.learningRate=3e-5")
    assert [source.path for source in spec.data.train] == ["a=b", "c"]
    assert (spec.lora.rank, spec.training.learning_rate) == (4, 3e-5)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("training.maxSteps", "expected PATH=VALUE"),
        ("training.maxStep=3", "spec.training.maxStep: unknown field; did you mean maxSteps?"),
        ("data.train.0.colums={}", "spec.data.train.0.colums: unknown field; did you mean columns?"),
        ("lora.r=3", "spec.lora.r: unknown field; known: rank, alpha"),
        ("data.train.2.path=a", "expected an index from 0 to 1"),
        ("model.name.x=1", "'org/model' has no field x"),
        ("lora=", "spec.lora: has no value"),
        ("training.learningRate=.nan", "spec.training.learningRate: should be a finite number"),
        ("training.seed=!!int a", "not valid YAML"),
        ("lora.targets=[q_proj", "not valid YAML"),
    ],
)
def test_a_bad_override_is_named(load, override, words):
    with pytest.raises(JobFileError) as refusal:
        load(override)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "should hold one FineTuneJob, and has none"),
        ("just words", "should hold one FineTuneJob"),
        (f"{JOB}---\n{JOB}", "and has 2"),
        (f"{JOB}\tsuspend: true\n", "job.yaml, line 9: not valid YAML"),
        (f"{JOB}  training: {{}}\n", 'duplicate key "training"'),
        (f"{JOB}workers: {{nodes: 2}}\n", "workers: unknown field"),
        (JOB.replace("labels", "lables"), "metadata.lables: unknown field"),
        (JOB.replace("v1alpha1", "v1"), "apiVersion: should be 'finetune.dev/v1alpha1'"),
    ],
)
def test_a_bad_file_is_explained(load, text, words):
    with pytest.raises(JobFileError) as refusal:
        load(text=text)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "file", [*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/chain/?-*.yaml")], ids=lambda path: path.name
)
def test_the_examples_are_valid_and_find_their_data(file):
    source = load_job(file, []).spec.data.train[0]
    assert source.path.startswith("hf://") or (file.parent / source.path).is_file()


def test_the_cluster_example_carries_the_example_rows():
    inline = (ROOT / "examples/finetune.yaml").read_text().partition("helpdesk.jsonl: |\n")[2]
    assert [line.strip() for line in inline.splitlines()] == (ROOT / "examples/helpdesk.jsonl").read_text().splitlines()
