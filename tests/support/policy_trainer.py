"""Plays an attempt towards real replicas: it publishes random weights, and knows what sampling from them must give."""

import asyncio
import secrets
from contextlib import contextmanager

import torch

from finetune_api.messages import Assignment
from finetune_worker.checkpoint import policy_versions
from finetune_worker.checkpoint.policy_versions import PolicyVersion, TrainerNote
from finetune_worker.checkpoint.writer import write_rank_file
from finetune_worker.distributed.precision import DTYPES
from finetune_worker.distributed.tensor_shards import TensorShard, state_name
from finetune_worker.inference.base import TokenRequest, complete
from finetune_worker.inference.connection import Connection
from finetune_worker.inference.loading import load_model
from finetune_worker.models.files import locate
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.models.names import tensor_name
from finetune_worker.rollout.replica_fleet import ReplicaFleet
from finetune_worker.run.identity import PinnedCommits
from finetune_worker.storage.folder_store import FolderStore
from finetune_worker.storage.paths import Inputs
from tests.support.trial import NAME

# The prompt fills several blocks of a cache, and the seeds need all 64 bits.
PROMPT = list(range(40, 190))
REQUESTS = [TokenRequest(PROMPT, 6, 2**64 - 2 - index, temperature=0.7) for index in range(4)]


@contextmanager
def replicas_of(trial):
    """Starts the trial's replicas, with no attempt."""
    spec = trial.spec(workers={"nodes": 1})
    with trial.keeping_replicas() as replicas, trial.starting(1) as environment:
        replicas.serve(Assignment(order="run", job_name=NAME, job_uid="uid"), spec, environment)
        for _ in range(spec.rollout_replicas):
            replicas.add()
        yield replicas


def call(replica, key, path, body=None):
    """Returns the status and the message of a replica's answer."""

    async def ask():
        async with Connection(replica.server.address, key).call(path, body) as reply:
            return reply.status, await reply.problem()

    return asyncio.run(ask())


class PolicyTrainer:
    def __init__(self, trial, writer=1, precision="fp32", **edits):
        self._spec, self.store, self.writer = trial.spec(**edits), FolderStore(trial.folder), writer
        files = locate(self._spec.model, Inputs("/", None))
        self._model_spec = ModelSpec(self._spec, files, has_dropout=False)
        self._is_adapter = self._model_spec.lora is not None
        pins = PinnedCommits(fingerprint=files.fingerprint())
        self.key = secrets.token_hex()
        self._note = TrainerNote(
            writer=writer, api_key=self.key, spec=self._spec.to_dict(), pins=pins, precision=precision
        )
        self._note.write(self.store)
        # Each step's model, to compare with.
        self.models = {}
        self.waits, self.fleet = [], None

    @contextmanager
    def talking_to(self, replicas, **options):
        def servers():
            return Assignment.model_validate_json(replicas.assignment_file.read_bytes()).rollout_servers

        self.fleet = ReplicaFleet(self._note, self._is_adapter, servers, self.waits.append, **options)
        try:
            yield self
        finally:
            self.fleet.close()

    def write(self, step):
        version, trainable = PolicyVersion(self.writer, step), self._model_spec.trainable
        model = self.models[step] = load_model(self._model_spec, DTYPES[self._note.precision], torch.device("cpu"))
        generator, shards = torch.Generator().manual_seed(1000 * self.writer + step), []
        precision = "fp32" if self._is_adapter else self._note.precision
        for name, weight in model.named_parameters():
            if tensor_name(name) in trainable:
                weight += torch.randn(weight.shape, generator=generator) * 0.03
                shards.append(TensorShard.whole(state_name("weight", tensor_name(name)), weight.to(DTYPES[precision])))
        rank_file = write_rank_file(shards, self.store, version.folder, "rank-00000.safetensors")
        shapes = {shard.name: tuple(shard.view.shape) for shard in shards}
        policy_versions.commit(self.store, version, shapes, precision, [rank_file])
        return version

    def publish(self, step):
        self.write(step)
        self.fleet.offer(step, step - self._spec.max_staleness)

    def submit(self, step, requests=REQUESTS):
        async def together():
            return await asyncio.gather(*(complete(self.fleet.sampler(step), each) for each in requests))

        return self.fleet.submit(together())

    def sample(self, step, requests=REQUESTS):
        return self.submit(step, requests).result(timeout=500)

    @torch.no_grad()
    def gap(self, step, completions, requests=REQUESTS):
        """Returns the largest difference between the completions' log-probabilities and those of the step's model."""
        gaps = []
        for request, tokens in zip(requests, completions, strict=True):
            logits = self.models[step](torch.tensor([[*request.prompt, *tokens.ids[:-1]]]), use_cache=False).logits
            own = (logits[0, -len(tokens.ids) :].float() / (request.temperature or 1)).log_softmax(-1)
            gaps.append((own[range(len(tokens.ids)), tokens.ids] - torch.tensor(tokens.logprobs)).abs().max().item())
        return max(gaps)
