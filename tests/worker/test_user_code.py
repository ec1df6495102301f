"""code.path, code.requirements and entrypoints, with real ranks and a real pip that has no index."""

import zipfile
from importlib.metadata import version

import pytest

from finetune_worker.common.errors import InvalidCode
from finetune_worker.run import code_files
from finetune_worker.run.code_files import CodeFiles
from finetune_worker.storage.paths import Inputs
from tests.support.models import prompts, write_rows

SHOP = {
    "shop/__init__.py": "",
    "shop/bonus.txt": "3",
    "shop/scores.py": "from pathlib import Path\n"
    "BONUS = int(Path('shop/bonus.txt').read_text())\n"
    "def reward(completion): return BONUS\n"
    "async def metric(bonus): return BONUS + bonus\n"
    "def broken(): return {}['key']\n",
}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write_wheel(folder, name, release, source, requires=""):
    info = f"{name}-{release}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{release}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n{requires}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def trial_of(make_trial, tmp_path):
    rows = write_rows(tmp_path / "prompts.jsonl", prompts(3))

    def make(code, reward="shop.scores:reward", **spec):
        given = {"entrypoint": reward} if ":" in reward and "\n" not in reward else {"source": reward}
        grpo = {"generations": 2, "maxNewTokens": 2, "rewards": [{"name": "own", **given}]}
        trial = make_trial(None, rows, method="grpo", grpo=grpo, code=code, training={"maxSteps": 4}, **spec)
        trial.environment |= {
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(tmp_path),
            "PIP_CONSTRAINT": "",
            "PIP_CONFIG_FILE": "/dev/null",
        }
        return trial

    return make


def test_only_what_belongs_to_the_code_is_taken(tmp_path):
    others = [
        ".env",
        ".git/HEAD",
        "shop/__pycache__/a.pyc",
        "env/pyvenv.cfg",
        "runs/a/run.json",
        "runs/b/writers/1.json",
    ]
    write_files(tmp_path, SHOP | dict.fromkeys(others, "") | {"job.yaml": "apiVersion: finetune.dev/v1alpha1"})
    (tmp_path / "shop/loop").symlink_to(tmp_path)
    assert CodeFiles.from_source(".", Inputs(str(tmp_path), tmp_path)).contents.keys() == SHOP.keys()


@pytest.mark.parametrize(
    ("path", "words"), [("nowhere", "no folder"), ("shop/scores.py", "no folder"), (".", "more than")]
)
def test_a_path_that_is_no_folder_of_code_is_named(tmp_path, monkeypatch, path, words):
    monkeypatch.setattr(code_files, "MAX_FILES", 2)
    with pytest.raises(InvalidCode, match=f"code.path {path}.*{words}"):
        CodeFiles.from_source(path, Inputs(str(write_files(tmp_path, SHOP)), tmp_path))


@pytest.mark.slow
def test_a_job_keeps_its_copy_of_the_code_and_a_new_job_with_other_code_is_another_run(trial_of, tmp_path):
    code = write_files(tmp_path / "code", SHOP)
    evaluation = {"metrics": [{"name": "own", "entrypoint": "shop.scores:metric"}], "maxNewTokens": 2}
    trial = trial_of(
        {"path": str(code)}, data={"eval": [{"path": str(tmp_path / "prompts.jsonl")}]}, evaluation=evaluation
    )
    run_id = trial.run_until(2).report.run_id
    (trial.folder / "code/shop/bonus.txt").write_text("damaged")
    trial.run_until(3, assignment={"run_id": run_id})
    assert (trial.folder / "code/shop/bonus.txt").read_text() == "3"

    (code / "shop/bonus.txt").write_text("100")
    outcome = trial.attempt().outcome
    assert (outcome.reason, "(shop/bonus.txt)" in outcome.message, "continueFrom" in outcome.message) == (
        "RunMismatch",
        True,
        True,
    )
    assert trial.finish(2, assignment={"run_id": run_id}).report.evaluation.metrics == {"own": 4}
    assert [line["reward"] for line in trial.metrics] == [3] * 4
    assert not list(code.rglob("__pycache__"))


@pytest.mark.slow
@pytest.mark.matrix
def test_code_comes_from_a_bucket_into_a_run_folder_in_a_bucket(trial_of, bucket, gateway, tmp_path):
    for name in SHOP:
        bucket.put(write_files(tmp_path / "code", SHOP) / name, f"code/{name}")
    trial = trial_of({"path": f"{bucket.uri}/code/"}, storage={"uri": bucket.uri})
    trial.environment |= gateway.environment
    assert trial.finish(2).report.progress.reward == 3


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize(
    ("entrypoint", "words"),
    [
        ("shop.nothing:reward", "has no module shop.nothing in code.path"),
        ("shop.scores:nothing", "has no function nothing in"),
        ("shop.scores:broken", "raised KeyError at shop/scores.py, line 5"),
        ("needy:reward", "No module named 'elsewhere'; a package goes into code.requirements"),
    ],
)
def test_an_entrypoint_that_does_not_work_is_named(trial_of, tmp_path, entrypoint, words):
    code = write_files(tmp_path / "code", SHOP | {"needy.py": "import elsewhere"})
    outcome = trial_of({"path": str(code)}, entrypoint).attempt().outcome
    assert (outcome.reason, words in outcome.message) == ("InvalidReward", True), outcome


@pytest.mark.slow
def test_requirements_are_installed_once_and_only_the_users_functions_see_them(trial_of, tmp_path):
    # The worker itself could not run with this pydantic, and torch is not to be installed again.
    write_wheel(tmp_path, "pydantic", "0.1", "VALUE = 5")
    write_wheel(
        tmp_path, "scorer", "1.0", "from pydantic import VALUE", "Requires-Dist: pydantic<1\nRequires-Dist: torch\n"
    )
    trial = trial_of({"requirements": ["scorer==1.0"]}, "import scorer\nreward = lambda: scorer.VALUE")
    trial.run_until(2, nodes=2)
    for wheel in tmp_path.glob("*.whl"):
        wheel.unlink()
    trial.finish()
    assert [line["reward"] for line in trial.metrics] == [5] * 4
    assert version("pydantic") != "0.1"


@pytest.mark.slow
@pytest.mark.matrix
def test_a_requirement_that_cannot_be_installed_fails_the_job_with_pips_reason(trial_of):
    outcome = trial_of({"requirements": ["nowhere==1.0"]}).attempt().outcome
    assert (outcome.kind, outcome.reason) == ("Invalid", "InvalidCode")
    assert "No matching distribution found for nowhere==1.0" in outcome.message
