import asyncio
import inspect

import openai
import pytest

from finetune_worker.serving.api import ServedModel, application
from tests.support.scripted_sampler import ScriptedSampler, format_for, listening_in_a_thread

KEY = "the-key"
CONTEXT = 4000


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs an async test in an event loop of its own."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True


@pytest.fixture(scope="session")
def chat_format():
    return format_for("chatml", CONTEXT)


@pytest.fixture
def sampler(chat_format):
    return ScriptedSampler(chat_format.tokenizer)


@pytest.fixture
def models(chat_format, sampler):
    return {
        "org/tuned": ServedModel("org/tuned", chat_format, sampler),
        "base": ServedModel("base", chat_format, sampler, "w0"),
    }


@pytest.fixture
def url(models):
    with listening_in_a_thread(application(lambda: models, KEY)) as url:
        yield url


@pytest.fixture(scope="session")
def any_client():
    """A new client takes most of a test's time, to load the system's certificates."""
    with openai.OpenAI(api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def client(any_client, url):
    return any_client.with_options(base_url=f"{url}/v1")
