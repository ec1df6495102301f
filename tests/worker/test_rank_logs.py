"""What the ranks print is kept in the run folder's logs/."""

import asyncio
import os
import signal
from contextlib import suppress

import pytest

from finetune_api.messages import Assignment, Outcome
from finetune_api.spec import Spec
from finetune_worker.agent import log_keeper
from finetune_worker.agent.log_keeper import LogKeeper
from finetune_worker.common.launch import Launch, NodeConfig
from finetune_worker.run import logs
from finetune_worker.storage import paths
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.folder_store import FolderStore
from tests.support.jobs import manifest
from tests.support.models import prompts, write_rows
from tests.support.trial import send
from tests.support.waiting import wait_for

SECRET = "correct-horse-battery"


def texts(store):
    return {name: store.read(f"logs/{name}").decode() for name in store.names_in("logs") if logs.LogPart.parse(name)}


class Node:
    """A node agent's logs, with the test in the place of its one rank."""

    def __init__(self, folder, attempt=1, uid="ours", **spec):
        assignment = Assignment(order="run", job_name="job", job_uid=uid, attempt=attempt)
        spec = Spec.model_validate(manifest(**spec)["spec"])
        self._launch = Launch(assignment, spec, NodeConfig(folder, folder, folder / "cache", False), 0)
        self.store = paths.run_folder(self._launch)

    def claim(self):
        Fence.claim(self.store, self._launch.assignment.job_uid, self._launch.assignment.attempt)
        return self

    def run(self, rank=lambda write: None, reason=""):
        async def attempt():
            keeper = LogKeeper([self._launch])
            keeper.start()
            with os.fdopen(os.dup(keeper.logs[0].inlet.fileno()), "wb") as pipe:
                keeper.logs[0].start()
                await asyncio.to_thread(rank, lambda output: (pipe.write(output), pipe.flush()))
            keeper.logs[0].note("The end.")
            await keeper.finish(Outcome(kind="Failed", reason=reason))

        asyncio.run(attempt())
        return self

    def wait_for(self, text):
        def is_stored():
            # An old part may go while the folder is read.
            with suppress(FileNotFoundError):
                return text in "".join(texts(self.store).values())
            return False

        wait_for(is_stored, f"{text} to be stored")


def test_a_log_is_stored_as_it_grows_without_secrets_or_escape_codes(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("JUDGE_KEY", SECRET)
    node = Node(tmp_path).claim()

    def rank(write):
        write(b"first\nkey " + SECRET[:9].encode())
        node.wait_for("first\n")
        write(
            SECRET[9:].encode() + b" \x1b[2J \xff\r\n" + b"x" * (2**13 - 5) + SECRET.encode() * 2000 + b"\nunfinished"
        )

    (text,) = texts(node.run(rank).store).values()
    began, *lines, ended = text.splitlines()
    assert ("Attempt 1 begins, as rank 0 of 1" in began, ended.endswith("The end.")) == (True, True)
    assert lines == ["first", r"key $JUDGE_KEY \x1b[2J \xff", "x" * (2**13 - 5) + "$JUDG [cut]", "unfinished"]
    assert "first\nkey " in capfd.readouterr().err


def test_a_flood_keeps_its_beginning_and_its_end(tmp_path):
    node = Node(tmp_path).claim()

    def rank(write):
        for wave in range(2):
            write(b"".join(b"%d %d %s\n" % (wave, line, b"x" * 1000) for line in range(3000)))
            node.wait_for(f"\n{wave} 2999 ")

    kept = list(texts(node.run(rank).store).values())
    assert (len(kept), max(map(len, kept)) <= logs.PART_BYTES) == (logs.PARTS_OF_AN_ATTEMPT, True)
    assert "\n0 0 x" in kept[0]
    newest = [int(line.split()[1]) for line in "".join(kept[1:]).splitlines()[:-1]]
    assert newest == list(range(newest[0], 3000))


def test_names_sort_by_attempt_across_jobs_and_the_oldest_go(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "PARTS_OF_EARLIER_ATTEMPTS", 3)
    for uid, attempt in (("old", 8), ("old", 9), ("old", 10), ("new", 1)):
        Node(tmp_path, attempt, uid).claim().run()
    # This attempt ends before it has claimed the folder.
    store = Node(tmp_path, 2, "new").run().store
    assert [text.split()[4] for text in texts(store).values()] == ["9", "10", "1", "2"]


@pytest.mark.parametrize("holder", ["nobody", "another job", "a later job", "another run of this job"])
def test_nothing_is_written_to_a_folder_that_is_not_this_runs(tmp_path, holder):
    node = Node(tmp_path, attempt=2)
    if holder == "a later job":
        node.claim()
    if holder != "nobody":
        Node(tmp_path, uid="ours" if holder == "another run of this job" else "theirs").claim()
    before = set(tmp_path.rglob("*"))
    node.run(lambda write: write(b"Hello.\n"), "RunMismatch" if holder == "another run of this job" else "Crashed")
    assert set(tmp_path.rglob("*")) == before


def test_a_bucket_that_is_away_holds_nothing_up_and_gets_the_log_later(tmp_path, monkeypatch, bucket, gateway):
    for name, value in gateway.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(log_keeper, "_REWRITE_SECONDS", 0.05)
    node = Node(tmp_path, storage={"claimName": None, "uri": bucket.uri}).claim()

    def rank(write):
        write(b"before\n")
        node.wait_for("before\n")
        gateway.fault = lambda method, path: 503
        write((b"x" * 999 + b"\n") * 200 + b"during\n")

    node.run(rank)
    gateway.fault = lambda method, path: None
    node.wait_for("The end.")
    assert "".join(texts(node.store).values()).splitlines()[1:-1] == ["before", *["x" * 999] * 200, "during"]


def test_the_leader_has_the_rewards_prints_and_a_rank_the_stack_of_its_native_crash(make_trial, tmp_path):
    source = (
        "import os\ndef reward(completion):\n    print('Scored on', os.environ['RANK'])\n    return len(completion)"
    )
    grpo = {"generations": 2, "maxNewTokens": 2, "rewards": [{"name": "a", "source": source}]}
    rows = write_rows(tmp_path / "prompts.jsonl", prompts(4))
    trial = make_trial(None, rows, method="grpo", grpo=grpo, training={"maxSteps": 10**6, "batchSize": 4})
    trial.keeps_logs = True
    trial.attempt(2, 1, send(signal.SIGSEGV, rank=1))
    leader, other = texts(FolderStore(trial.folder)).values()
    assert ("Scored on 0" in leader, "Scored on" in other) == (True, False)
    assert "Fatal Python error: Segmentation fault" in other
    assert "Rank 1 was killed by SIGSEGV" in other.splitlines()[-1]


def test_a_job_with_a_bad_row_has_its_log(make_trial, tmp_path):
    trial = make_trial(None, write_rows(tmp_path / "bad.jsonl", [{"prompt": "a", "completion": "b"}, {"prompt": "a"}]))
    trial.keeps_logs = True
    trial.attempt()
    (text,) = texts(FolderStore(trial.folder)).values()
    assert "Rank 0 ended: InvalidData. " in text
