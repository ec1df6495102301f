"""Opens an episode for a test, and shows what it has recorded."""

from contextlib import asynccontextmanager
from dataclasses import replace

import openai

from finetune_worker.run.episodes import NO_LABEL
from finetune_worker.serving.episode_server import EpisodeServer, EpisodeSettings
from tests.support.scripted_sampler import listening

END = "<|im_end|>"
SETTINGS = EpisodeSettings(seed=11, temperature=0.7, overrides_sampling=True, max_new_tokens=200, max_calls=8)


@asynccontextmanager
async def agent(chat_format, sampler, **settings):
    server = EpisodeServer(chat_format, "policy")
    async with listening(server.application) as url:
        with server.open(sampler, replace(SETTINGS, **settings)) as episode:
            http = openai.DefaultAsyncHttpxClient(verify=False)
            options = {"api_key": episode.api_key, "max_retries": 0, "http_client": http}
            async with openai.AsyncOpenAI(base_url=url + episode.path, **options) as client:
                yield client, episode


def shown(episode, chat_format):
    """Returns each recorded sequence as text, with its labelled tokens between guillemets."""
    texts = []
    for sequence in episode.recording()["sequences"]:
        assert len(sequence.log_probs) == sum(label != NO_LABEL for label in sequence.labels)
        pairs = zip(sequence.ids, sequence.labels, strict=True)
        tokens = (
            (chat_format.tokenizer.decode(token), {NO_LABEL: "{}", token: "«{}»"}[label]) for token, label in pairs
        )
        text = "".join(form.format(token) for token, form in tokens).replace("»«", "")
        texts.append(text.partition("<|im_start|>assistant\n")[2] or text)
    return texts
