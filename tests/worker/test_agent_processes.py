"""Users' agents, in their real processes and with the real OpenAI client."""

import asyncio
import os
import random
import re
import signal

import numpy as np
import psutil
import pytest
from aiohttp import web

from finetune_api.what import Agent
from finetune_worker.common.errors import InvalidAgent
from finetune_worker.rollout import agent_processes
from finetune_worker.rollout.agent_processes import without_loopback_proxy
from finetune_worker.rollout.calls import EpisodeFailed
from finetune_worker.rollout.forking import memory_guard
from finetune_worker.rollout.functions import require_python
from tests.support.functions import MEET, agents_of, processes_named, run_episode, until
from tests.support.scripted_sampler import listening

pytestmark = pytest.mark.slow

# Each episode runs the Python in its row's column `body`, which sets `result`.
ANY_BODY = """
async def episode(body, **given):
    names = {**globals(), **given, "result": None}
    exec(body, names)
    return names["result"]
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Runs a test's coroutine with one set of processes, since starting a fork server takes seconds."""
    folder = tmp_path_factory.mktemp("agents")
    with asyncio.Runner() as runner:
        context = agents_of(f"FOLDER = {str(folder)!r}\n{MEET}{ANY_BODY}")
        agents = runner.run(context.__aenter__())

        def run(test):
            for file in folder.iterdir():
                file.unlink()
            return runner.run(test(agents, folder))

        yield run
        runner.run(context.__aexit__(None, None, None))


def endpoint(requests):
    """Answers with the last message's length, or with an error for the message "fail"."""

    async def complete(request):
        text = (await request.json())["messages"][-1]["content"]
        requests.append((request.match_info["episode"], request.headers["Authorization"], text))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": str(len(text))}}
        return web.json_response({"id": "1", "choices": [choice]}, status=500 if text == "fail" else 200)

    application = web.Application()
    application.router.add_post("/{episode}/v1/chat/completions", complete)
    return listening(application)


CALLS_THE_MODEL = """
import os, openai
async def episode(client, base_url, api_key, model, generation, text):
    print("the agent says hello")
    assert (model, client.timeout, os.environ["OPENAI_API_KEY"]) == ("policy", None, "of a provider")
    assert "OPENAI_BASE_URL" not in os.environ
    request = {"model": model, "messages": [{"role": "user", "content": text}]}
    first = await client.chat.completions.create(**request)
    with openai.OpenAI(base_url=base_url, api_key=api_key) as own:
        second = own.chat.completions.create(**request)
    return int(first.choices[0].message.content) + int(second.choices[0].message.content) + generation / 10
"""


@pytest.mark.parametrize("named", ["client, model", "base_url"])
def test_the_row_of_an_agent_that_names_its_endpoint_has_only_columns(named):
    async def test():
        async with agents_of(f"def episode({named}, **row): return row == dict(order=7)") as agents:
            assert await run_episode(agents, order=7) == 1

    asyncio.run(test())


def test_an_episode_reaches_its_own_endpoint_past_any_proxy_and_its_client_never_retries(monkeypatch, capfd):
    async def test():
        async with endpoint(requests := []) as url, endpoint(proxied := []) as proxy:
            for name, value in {"HTTP_PROXY": proxy, "all_proxy": proxy, "OPENAI_API_KEY": "of a provider"}.items():
                monkeypatch.setenv(name, value)
            async with agents_of(CALLS_THE_MODEL) as agents:
                assert await run_episode(agents, f"{url}/a/v1", generation=1, text="abc") == 6.1
                assert await run_episode(agents, f"{url}/b/v1", generation=2, text="a") == 2.2
                assert len(processes_named("agents")) - before == 1
                with pytest.raises(EpisodeFailed, match="raised InternalServerError at its line 8"):
                    await run_episode(agents, f"{url}/c/v1", text="fail")
        assert requests == [("a", "Bearer key", "abc")] * 2 + [("b", "Bearer key", "a")] * 2 + [
            ("c", "Bearer key", "fail")
        ]
        assert not proxied

    before = len(processes_named("agents"))
    asyncio.run(test())
    assert "the agent says hello" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("body", "problem", "in_traceback"),
    [
        ("{}['key']", "raised KeyError at its line 11 ('key')", "exec(body, names)"),
        ("raise SystemExit(0)", "raised SystemExit", "SystemExit: 0"),
        ("import asyncio; raise asyncio.CancelledError", "raised CancelledError", "CancelledError"),
        ("os._exit(0)", "ended its process with the exit code 0", ""),
        ("import ctypes; ctypes.string_at(0)", "ended its process with SIGSEGV", "line 11 in episode"),
        ("os.killpg(0, 9)", "was killed by SIGKILL", ""),
        ("os.kill(os.getppid(), 9); time.sleep(600)", "was killed by SIGKILL", ""),
        ("result = 'good'", "returned a value of type str instead of a number", ""),
        ("result = float('nan')", "returned nan instead of a finite number", ""),
        ("result = 1e200", "returned a number too large", ""),
    ],
)
def test_one_that_goes_wrong_fails_alone(shared, body, problem, in_traceback):
    async def test(agents, folder):
        neighbour = asyncio.create_task(run_episode(agents, body="meet(2); result = 1"))
        await until(lambda: list(folder.iterdir()))
        with pytest.raises(EpisodeFailed, match=re.escape(problem)) as failure:
            await run_episode(agents, body=body)
        assert in_traceback in failure.value.traceback
        assert (await run_episode(agents, body="meet(2)"), await neighbour) == (None, 1)

    shared(test)


DAEMON = "import subprocess; subprocess.run(f'sleep 600 & echo $! >{FOLDER}/pid', shell=True, start_new_session=True)"


def test_one_that_blocks_holds_nobody_up_and_is_cancelled_with_all_that_it_started(shared):
    async def test(agents, folder):
        blocked = asyncio.create_task(run_episode(agents, body=f"{DAEMON}; meet(9); time.sleep(600)"))
        others = [run_episode(agents, body="meet(9); result = os.getpid()") for _ in range(8)]
        assert len(set(await asyncio.gather(*others))) == 8
        daemon = psutil.Process(int((folder / "pid").read_text()))
        agent = daemon.parent()
        blocked.cancel()
        await asyncio.wait([blocked])
        assert (daemon.is_running(), agent.is_running(), blocked.cancelled()) == (False, False, True)

    shared(test)


@pytest.mark.parametrize(
    "leak",
    [
        DAEMON,
        "import threading; threading.Thread(target=time.sleep, args=[600]).start()",
        "import asyncio; os.kept = asyncio.create_task(asyncio.sleep(600))",
        "import asyncio; asyncio.get_running_loop().run_in_executor(None, time.sleep, 600)",
        "import asyncio; asyncio.get_running_loop().call_later(600, os._exit, 1)",
        "import signal; signal.alarm(600)",
        "for _ in range(50): os.pipe()",
        "os.kept = b'x' * 2**27",
        "os.environ['OPENAI_BASE_URL'] = base_url",
        "os.chdir('/')",
    ],
)
def test_a_process_in_which_something_is_left_behind_runs_no_other_episode(shared, leak):
    async def test(agents, folder):
        assert not psutil.pid_exists(int(await run_episode(agents, body=f"{leak}\nresult = os.getpid()")))
        assert not any(psutil.pid_exists(int(file.read_text())) for file in folder.iterdir())

    shared(test)


def test_when_memory_runs_out_the_episode_that_has_taken_it_is_killed(shared, monkeypatch):
    async def test(agents, folder):
        neighbour = asyncio.create_task(run_episode(agents, body="meet(3); result = 1"))
        greedy = asyncio.create_task(run_episode(agents, body="kept = b'x' * 2**28; meet(3)"))
        await until(lambda: len(list(folder.iterdir())) == 2)
        monkeypatch.setattr(memory_guard, "free_memory", lambda: 0)
        with pytest.raises(EpisodeFailed, match=r"took \d+ MiB of memory, and was killed"):
            await greedy
        assert not psutil.pid_exists(int(await run_episode(agents, body="meet(3); result = os.getpid()")))
        assert await neighbour == 1

    shared(test)


def test_episodes_go_on_and_begin_after_the_fork_server_has_been_killed(shared):
    async def test(agents, folder):
        running = asyncio.create_task(run_episode(agents, body="meet(12); result = 1"))
        await until(lambda: list(folder.iterdir()))
        (server,) = processes_named("fork-server")
        os.kill(server.pid, signal.SIGKILL)
        later = [run_episode(agents, body="meet(12); result = 1") for _ in range(11)]
        assert await asyncio.gather(running, *later) == [1] * 12
        assert processes_named("fork-server") not in ([], [server])

    shared(test)


def test_an_episode_draws_from_its_own_seed_even_if_it_imports_numpy_itself(shared):
    async def test(agents, folder):
        body = "import random, numpy; result = random.random() + numpy.random.rand()"
        return [await run_episode(agents, body=body, seed=seed) for seed in (1, 2, 1)]

    assert shared(test) == [random.Random(seed).random() + np.random.RandomState(seed).rand() for seed in (1, 2, 1)]


def test_a_column_wins_over_an_argument_of_its_name(shared):
    async def test(agents, folder):
        return await run_episode(agents, body="result = client + model", client=1, model=2)

    assert shared(test) == 3


@pytest.mark.matrix
def test_a_plain_function_from_a_folder_is_an_agent_too(tmp_path, caplog):
    async def test():
        (tmp_path / "shop.py").write_text("def episode(generation, model): return generation + model")
        async with agents_of("shop:episode", folder=tmp_path) as agents:
            return await run_episode(agents, generation=2, model=5, unused=0)

    assert asyncio.run(test()) == 7
    assert "The agent's argument model is the row's column" in caplog.text


WITH_THE_SDK = """
import os
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
from agents import Agent, OpenAIChatCompletionsModel, Runner
def episode(client, model, text):
    meet(3)
    return int(Runner.run_sync(Agent("counter", model=OpenAIChatCompletionsModel(model, client)), text).final_output)
"""


@pytest.mark.matrix
def test_the_agents_sdk_runs_in_processes_that_are_forked_after_its_import(tmp_path, caplog):
    async def test():
        async with endpoint([]) as url, agents_of(f"FOLDER = {str(tmp_path)!r}\n{MEET}{WITH_THE_SDK}") as agents:
            return await asyncio.gather(*(run_episode(agents, f"{url}/a/v1", text="x" * n) for n in (1, 2, 3)))

    caplog.set_level("INFO")
    assert asyncio.run(test()) == [1, 2, 3]
    assert "cannot share" not in caplog.text


@pytest.mark.matrix
def test_an_agent_that_loads_much_runs_fewer_episodes_at_once(monkeypatch, caplog):
    async def test():
        source = "import os, time\nkept = b'x' * 2**27\ndef episode(): time.sleep(0.1); return os.getpid()"
        async with agents_of(source) as agents:
            return await asyncio.gather(*(run_episode(agents) for _ in range(6)))

    monkeypatch.setattr(agent_processes, "free_memory", lambda: 400 * 2**20)
    assert len(set(asyncio.run(test()))) <= 2
    assert "Only 2 episodes run at once" in caplog.text


def test_one_that_cannot_be_loaded_is_refused_before_any_episode():
    async def test():
        async with agents_of("def run(client): ..."):
            pass

    with pytest.raises(InvalidAgent, match="The agent defines no function named episode as it was loaded"):
        asyncio.run(test())
    with pytest.raises(InvalidAgent, match="The agent is not valid Python"):
        require_python("agent", [Agent(source="def episode(:")])


@pytest.mark.parametrize(
    ("variables", "hosts"),
    [({}, "127.0.0.1"), ({"NO_PROXY": ".svc"}, ".svc,127.0.0.1"), ({"no_proxy": "*", "NO_PROXY": "a"}, "*")],
)
def test_the_users_own_exceptions_from_the_proxy_are_kept(variables, hosts):
    assert without_loopback_proxy(variables) == {"no_proxy": hosts, "NO_PROXY": hosts}
