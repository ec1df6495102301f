"""Stands in for `vllm serve` where there is none, with transformers and PEFT behind the routes that a replica calls.

It shows that the exported folders hold the right weights. What vLLM makes of the flags is left to `make test-vllm`.
"""

import argparse
import os

from aiohttp import web
from peft import PeftModel
from transformers import AutoModelForCausalLM

from finetune_worker.inference.base import TokenRequest
from tests.support.sampling import plain_completion


class StandIn:
    def __init__(self, folder):
        self._folder, self._is_paused, self._has_stale_cache = folder, False, False
        self._models = {"base": AutoModelForCausalLM.from_pretrained(folder)}

    async def answer(self, request):
        if request.path.startswith("/v1"):
            assert request.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        body = await request.json() if request.can_read_body else {}
        match request.path:
            case "/v1/completions":
                return web.json_response({"choices": [self._complete(body)]})
            case "/v1/load_lora_adapter":
                base = AutoModelForCausalLM.from_pretrained(self._folder)
                self._models[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"])
            case "/v1/unload_lora_adapter":
                del self._models[body["lora_name"]]
            case "/collective_rpc":
                assert self._is_paused
                base, path = self._models["base"], body["kwargs"]["weights_path"]
                configs = {"config": base.config, "generation_config": base.generation_config}
                self._models["base"] = AutoModelForCausalLM.from_pretrained(path, **configs)
                self._has_stale_cache = True
            case "/reset_prefix_cache":
                self._has_stale_cache = False
            case "/pause" | "/resume":
                self._is_paused = request.path == "/pause"
        return web.json_response({"success": True})

    def _complete(self, body):
        assert not self._is_paused
        assert not self._has_stale_cache
        request = TokenRequest(body["prompt"], body["max_tokens"], body["seed"], temperature=body["temperature"])
        tokens = plain_completion(self._models[body["model"]], request)
        return {"token_ids": tokens.ids, "logprobs": {"token_logprobs": tokens.logprobs}, "finish_reason": "length"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("command", "model", "--uds"):
        parser.add_argument(name)
    given, _ = parser.parse_known_args()
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", StandIn(given.model).answer)
    web.run_app(
        application, path=given.uds, print=lambda _: print(f"The stand-in is process {os.getpid()}.", flush=True)
    )
