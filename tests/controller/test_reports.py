"""What leaves a pod in its reports, and what the operator makes of a node agent that misbehaves."""

import asyncio
import itertools
import json
import socket
from collections import Counter
from contextlib import aclosing

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from finetune_api.messages import Notice, Outcome, RunReport
from finetune_api.status import Evaluated
from finetune_operator.backends import agents
from finetune_operator.backends.agents import AgentClient, AgentPoller
from finetune_worker.agent.status_server import StatusServer
from finetune_worker.common.redaction import Redactor
from tests.controller.builders import World


def test_the_pods_secrets_are_taken_out_of_its_reports():
    environment = {"HF_TOKEN": "hf_abc\n", "FROM_A_SECRET": "correct horse battery", "FINETUNE_STORAGE": "/storage/abc"}
    text = r"Bad header b'Bearer hf_abc\n' and correct horse battery at https://me:pw@host/ in /storage/abc."
    status_server = StatusServer(Redactor(environment))
    outcome = Outcome(kind="Failed", message=text)
    status_server.post(outcome=outcome, run=RunReport(waiting=outcome.model_copy()))
    published = json.loads(status_server.published())
    expected = r"Bad header b'Bearer $HF_TOKEN\n' and $FROM_A_SECRET at https://host/ in /storage/abc."
    assert published["outcome"]["message"] == published["run"]["waiting"]["message"] == expected


def test_tokens_and_signatures_are_hidden_though_the_environment_lacks_them():
    text = (
        f"hf_{'a' * 34}, 'Bearer {'b.' * 20}c' and https://host/a?X-Amz-Signature={'0f' * 32}&part=1. A Bearer token."
    )
    hidden = "[hidden], 'Bearer [hidden]' and https://host/a?X-Amz-Signature=[hidden]&part=1. A Bearer token."
    assert Redactor({})(text) == hidden


def test_a_short_password_is_hidden_and_the_path_of_a_file_of_secrets_is_not():
    redact = Redactor(
        {"DB_PWD": "hunter2", "PWD": "/home/alice/a", "AWS_SHARED_CREDENTIALS_FILE": "/home/alice/.aws/a"}
    )
    assert redact("hunter2 in /home/alice/a/reward.py") == "$DB_PWD in /home/alice/a/reward.py"


def test_a_secret_that_the_message_cuts_short_is_hidden_too():
    secret = "".join(map(str, range(400)))
    redact = Redactor({"AWS_SESSION_TOKEN": secret, "OTHER": secret[::-1]})
    assert redact(f"Bad {secret[:380]}. Bad {secret[::-1][:90]}. See.") == "Bad $AWS_SESSION_TOKEN Bad $OTHER See."


async def listen_to(answer, until):
    async def serve(_):
        return web.Response(text=answer())

    woken = asyncio.Event()
    async with RawTestServer(serve, host="127.0.0.1") as server, aclosing(AgentClient(10)) as client:
        poller = AgentPoller(client, woken.set)
        poller.set_targets({"worker": ("127.0.0.1", server.port)})
        async with asyncio.timeout(30):
            while not until(poller):
                await woken.wait()
                woken.clear()
        reports, unreachable = poller.reports, dict(poller.unreachable)
        poller.set_targets({})
        return reports, unreachable


@pytest.mark.parametrize(
    "answer",
    [
        "<html>",
        json.dumps({"padding": "x" * 2**16}),
        json.dumps({"run": {"warning": "x" * 10**4}}),
        json.dumps({"run": {"progress": {"step": 2**70, "totalSteps": 1}}}),
        json.dumps({"run": {"progress": {"step": 1, "totalSteps": 1, "loss": float("nan")}}}),
        json.dumps({"outcome": {"kind": "Failed", "reason": "not one word"}}),
        json.dumps({"rendezvousPort": -1}),
    ],
    ids=["html", "too large", "long text", "huge count", "nan", "reason", "port"],
)
def test_a_report_that_is_unfit_for_a_status_is_named_and_not_used(monkeypatch, answer):
    monkeypatch.setattr(agents, "_UNREACHABLE_SECONDS", 0.2)
    reports, unreachable = asyncio.run(listen_to(lambda: answer, until=lambda poller: poller.unreachable))
    assert (reports, "not with a valid report" in unreachable["worker"].message) == ({}, True)


async def silences_among(*kinds):
    """Polls node agents of these kinds until all that give no answer have been unreachable for three polls more."""

    async def serve(_):
        await asyncio.sleep(0.02)
        step = next(steps) if "training" in kinds else 1
        return web.Response(text=json.dumps({"run": {"progress": {"step": step, "totalSteps": 10**6}}}))

    steps = itertools.count()
    frozen, refusing = socket.create_server(("127.0.0.1", 0)), socket.socket()
    refusing.bind(("127.0.0.1", 0))
    async with RawTestServer(serve, host="127.0.0.1") as server, aclosing(AgentClient(10)) as client:
        ports = {"answering": server.port, "frozen": frozen.getsockname()[1], "refusing": refusing.getsockname()[1]}
        ports["training"] = server.port
        poller, fetch, polls = AgentPoller(client, lambda: None), client.fetch, Counter()
        client.jittered_wait = lambda _: 0
        client.fetch = lambda url, *rest: polls.update([url]) or fetch(url, *rest)
        poller.set_targets({kind: ("127.0.0.1", ports[kind]) for kind in kinds})
        async with asyncio.timeout(30):
            while len(polls) < len(kinds) or min(polls.values()) < 5:
                await asyncio.sleep(0.02)
            # The silences are read just after the next report of progress.
            before = poller.reports.get("training")
            while before and poller.reports["training"] is before:
                await asyncio.sleep(0)
        silent = set(poller.silences) - {"answering", "training"}
        poller.set_targets({})
    frozen.close()
    refusing.close()
    return silent


@pytest.mark.parametrize(
    ("kinds", "silent"),
    [
        (["frozen"], {"frozen"}),
        (["refusing"], set()),
        (["refusing", "answering"], {"refusing"}),
        (["refusing", "frozen", "training"], {"frozen"}),
    ],
    ids=["frozen", "out of the operator's reach", "out of reach, unlike its peer", "while its peer trains"],
)
def test_silence_counts_only_when_the_operators_network_is_not_its_cause(monkeypatch, kinds, silent):
    monkeypatch.setattr(agents, "_UNREACHABLE_SECONDS", 0.3)
    assert asyncio.run(silences_among(*kinds)) == silent


def test_a_report_of_a_later_release_is_understood():
    reports, _ = asyncio.run(listen_to(lambda: '{"prepared": true, "added": 1}', until=lambda poller: poller.reports))
    assert reports["worker"].prepared


def test_each_of_the_leaders_warnings_is_one_event_and_its_evaluation_reaches_the_status():
    world, evaluation = World.training(), Evaluated(step=5, loss=1.5, accuracy=0.25)
    notices = [Notice(reason="DataWarning", message="First."), Notice(reason="TrackerFailed", message="Second.")]
    for count in (1, 1, 2, 0, 2):
        world.report(0, run=RunReport(stage="Training", notices=notices[:count], evaluation=evaluation))
    assert [event.message for event in world.events if event.warning] == ["First.", "Second."]
    assert world.status.evaluation == evaluation
