"""`finetune chat`: a server for that command alone, and the base of a run that has trained all weights."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from finetune_api.spec import Spec
from finetune_worker.commands.export import WrongArgument, base_model
from finetune_worker.commands.served_models import BASE, open_models
from finetune_worker.commands.served_source import ServedSource, ServeOptions
from finetune_worker.rollout.event_loop import EventLoop, listen
from finetune_worker.run import identity
from finetune_worker.serving.api import ServedModel, application
from finetune_worker.storage.bucket_store import SCHEME
from finetune_worker.storage.paths import store_at


def serve_privately(models: list[ServedModel]) -> tuple[str, str]:
    """Returns the base URL and the key of a server that runs in a thread for as long as the process lives."""
    by_name, key = {model.name: model for model in models}, secrets.token_urlsafe(24)
    port = EventLoop("chat").run(listen(application(lambda: by_name, key), "127.0.0.1"))
    return f"http://127.0.0.1:{port}/v1", key


@contextmanager
def open_base(run_or_model: str, options: ServeOptions, trained: ServedModel) -> Iterator[ServedModel]:
    """The base takes as much memory again as the trained model."""
    with TemporaryDirectory(prefix="finetune-") as cache:
        location, trusts_code = _find_base(run_or_model, options, Path(cache))
        own = ServeOptions(dtype=options.dtype, trust_remote_code=options.trust_remote_code or trusts_code)
        with open_models(location, own) as models:
            base = next(iter(models.values()))
            # A base without a chat template has been trained with the one that the run gave it.
            chat = base.chat if base.chat.tokenizer.chat_template else trained.chat
            yield replace(base, name=f"{BASE}-model" if trained.name == BASE else BASE, chat=chat)


def _find_base(given: str, options: ServeOptions, cache: Path) -> tuple[str | ServedSource, bool]:
    """Returns the base or its folder, and whether its run has trusted its code."""
    folder = given.rstrip("/") if given.startswith(SCHEME) else str(Path(given).expanduser().resolve())
    # An export is one or two folders below its run's.
    for above in (folder.rsplit("/", depth)[0] for depth in range(3 if _exists(folder) else 0)):
        if above.removeprefix(SCHEME.rstrip("/")) and (run := _run_in(above, cache)):
            spec = Spec.model_validate(run.spec)
            files = base_model(run, spec, above, options.moved_files(), cache)
            if run.takes_media:
                # Its folder alone would have neither the run's data.processorArgs nor its model.audioEncoder.
                own = files if files.audio_encoder else replace(files, chat_template=None)
                return ServedSource(BASE, own, takes_media=True), spec.model.trust_remote_code
            return str(files.folder), spec.model.trust_remote_code
    if options.model:
        return options.model, False
    raise WrongArgument(f"--base: {given} is no run and no adapter, so its base is not known. Name it with --model.")


def _exists(folder: str) -> bool:
    return folder.startswith(SCHEME) or Path(folder).is_dir()


def _run_in(folder: str, cache: Path) -> identity.Identity | None:
    store = store_at(folder, cache)
    return identity.read(store) if store.exists(identity.FILE) else None
