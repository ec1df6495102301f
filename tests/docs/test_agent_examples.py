"""The examples with an agent: their data, what their code does with a model's answers, and that they train."""

import asyncio
import importlib
import json
import runpy
from collections import Counter

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from openai import AsyncOpenAI

from finetune_client.cli.job_file import load_job
from tests.support.jobs import ROOT

EXAMPLES = ROOT / "examples"
PARCELS = EXAMPLES / "parcels"
NUMBER, ROUTE = "482", {"from": "Oslo", "hub": "Rome", "to": "Paris"}
# A random model earns nothing from the agent, and this gives its groups a spread.
NOISE = {"name": "noise", "source": "def reward(raw_completion): return sum(raw_completion.encode()) % 97"}
WITH_MEGATRON = pytest.mark.preload("finetune_worker.strategies.megatron")


def rows_of(name):
    return [json.loads(line) for line in (PARCELS / name).read_text().splitlines()]


def call(name="track", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"id": "call-1", "type": "function", "function": function}]}


@pytest.fixture
def play(monkeypatch):
    """Runs an episode against a server that gives these answers in turn. Returns its reward and the tool's results."""
    monkeypatch.syspath_prepend(PARCELS / "agent")
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    async def run(episode, answers):
        results = []

        async def complete(request):
            results[:] = [one["content"] for one in (await request.json())["messages"] if one["role"] == "tool"]
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **next(answers)}}
            return web.json_response({"id": "1", "object": "chat.completion", "created": 0, "choices": [choice]})

        application = web.Application()
        application.router.add_post("/v1/chat/completions", complete)
        async with (
            Server(application) as server,
            AsyncOpenAI(base_url=f"{server.make_url('/v1')}", api_key="-") as client,
        ):
            return await episode(client, "model", NUMBER, ROUTE), [json.loads(result) for result in results]

    def play(entrypoint, *answers):
        module, function = entrypoint.split(":")
        return asyncio.run(run(getattr(importlib.import_module(module), function), iter(answers)))

    return play


@pytest.mark.parametrize("agent", ["parcels:episode", pytest.param("with_agents_sdk:episode", marks=pytest.mark.slow)])
def test_only_the_right_call_shows_the_route_and_only_the_right_city_is_rewarded(play, agent):
    right = call(parcel=NUMBER)

    assert play(agent, right, {"content": "Rome."}) == (1, [ROUTE])
    assert play(agent, right, {"content": "Paris"}) == (0, [ROUTE])
    assert play(agent, right, {"content": "Oslo, Rome, Paris"}) == (0, [ROUTE])
    assert play(agent, call(parcel="483"), {"content": "Paris"}) == (0, [{"error": "no such parcel"}])
    assert play(agent, right, right)[0] == 0
    assert play(agent, call("weather", town="Rome"), {"content": "Fog"})[0] == 0


def test_the_control_shows_no_city_and_rewards_a_lucky_guess(play):
    reward, (result,) = play("parcels:episode_without_the_route", call(parcel=NUMBER), {"content": "Rome"})

    assert (reward, set(result.values())) == (1, {"withheld"})


def test_the_data_is_what_the_script_writes():
    files = runpy.run_path(str(PARCELS / "write_data.py"))["files"]()

    assert {name: rows_of(name) for name in files} == files


def test_held_out_parcels_are_new_and_neither_one_city_nor_one_position_solves_them():
    held_out = rows_of("held-out.jsonl")
    cities = Counter(row["route"]["hub"] for row in held_out)
    positions = Counter(list(row["route"]).index("hub") for row in held_out)

    assert {row["number"] for row in held_out}.isdisjoint(row["number"] for row in rows_of("train.jsonl"))
    assert list(cities.values()) == [6] * 12
    assert list(positions.values()) == [12] * 6


def test_the_sft_shows_nothing_of_the_task():
    text, routes = (PARCELS / "other-tools.jsonl").read_text(), [row["route"] for row in rows_of("train.jsonl")]
    words = {"parcel", "track", "hub", *(city for route in routes for city in route.values())}

    assert [word for word in words if word in text] == []


@pytest.mark.parametrize("file", sorted(PARCELS.glob("*.yaml")), ids=lambda path: path.name)
def test_the_parcel_jobs_are_valid_and_find_their_data(file):
    data = load_job(file, []).spec.data

    assert [source.path for source in (*data.train, *data.eval) if not (PARCELS / source.path).is_file()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "engine"),
    [
        ("parcels/agents-sdk.yaml", "ddp"),
        pytest.param("parcels/2-grpo.yaml", "ddp", marks=pytest.mark.matrix),
        pytest.param("parcels/3-control.yaml", "ddp", marks=pytest.mark.matrix),
        pytest.param("yes-no-maybe-agent.yaml", "megatron", marks=[pytest.mark.matrix, WITH_MEGATRON]),
    ],
)
def test_an_example_agent_trains_a_tiny_model(make_trial, tiny_model, file, engine):
    spec, folder = load_job(EXAMPLES / file, []).spec, (EXAMPLES / file).parent
    trial = make_trial(
        tiny_model(max_position_embeddings=1024),
        folder / spec.data.train[0].path,
        model={"chatTemplateFrom": {"builtin": "chatml"}},
        code={"path": str(folder / spec.code.path)} if spec.code else None,
        method="grpo",
        grpo=spec.grpo.to_dict() | {"generations": 3, "maxNewTokens": 4, "rewards": [NOISE]},
        lora={},
        training={"maxSteps": 2, "batchSize": 2},
        strategy={"type": spec.strategy.type},
    )

    assert trial.finish().report.strategy == engine
    assert [(line["failedEpisodes"], line["gradNorm"] > 0) for line in trial.metrics] == [(0, True)] * 2
