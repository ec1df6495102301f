"""Runs the operator, in a pod or against KUBECONFIG."""

import asyncio
import logging
import resource
import sys
from contextlib import AsyncExitStack, aclosing

import kopf
from kubernetes.aio.config import ConfigException
from pydantic import ValidationError
from pydantic_settings import SettingsError
from pythonjsonlogger.json import JsonFormatter

from finetune_operator import handlers, monitoring
from finetune_operator.backends.agents import AgentClient
from finetune_operator.backends.kube import Kube
from finetune_operator.controller import Controller
from finetune_operator.election import Lease, stand_for_election
from finetune_operator.settings import Settings

_PROGRESS_SECONDS = 10


async def _operate(settings: Settings) -> None:
    async with AsyncExitStack() as stack:
        kube = await stack.enter_async_context(aclosing(await Kube.connect()))
        client = await stack.enter_async_context(aclosing(AgentClient(_PROGRESS_SECONDS)))
        controller = await stack.enter_async_context(aclosing(Controller(kube, client, settings)))
        if settings.http_port:
            stack.push_async_callback(
                (await monitoring.serve(controller, settings.http_address, settings.http_port)).cleanup
            )
        async with asyncio.TaskGroup() as tasks:
            leading = tasks.create_task(
                stand_for_election(
                    Lease(kube, settings.namespace or "default", settings.lease, settings.identity), controller.lead
                )
                if settings.lease
                else controller.lead()
            )
            # Every replica watches, so that one that takes over knows all the jobs already.
            await kopf.operator(
                registry=handlers.registry(controller, kube),
                settings=handlers.settings(),
                # Given, because kopf would look up the user's name, which a container's uid may not have.
                identity=settings.identity,  # type: ignore[arg-type]
                standalone=True,
                clusterwide=not settings.watch_namespaces,
                namespaces=settings.watch_namespaces,
            )
            leading.cancel()


def _log_as(form: str) -> None:
    handler = logging.StreamHandler()
    renamed = {"levelname": "level", "name": "logger"}
    handler.setFormatter(
        JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=renamed, timestamp="time")
        if form == "json"
        else logging.Formatter(
            "%(asctime)s %(name)s %(levelname)s %(namespace)s/%(job)s %(message)s",
            defaults={"namespace": "", "job": ""},
        )
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    # It would log each event of each object.
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)


def main() -> None:
    try:
        settings = Settings()
    except (ValidationError, SettingsError) as error:
        sys.exit(f"A FINETUNE_* variable is wrong. {error}")
    _log_as(settings.log_format)
    # Each worker takes a connection, and some runtimes start a container with a limit of 1,024.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        asyncio.run(_operate(settings))
    except ConfigException as error:
        sys.exit(f"There is no cluster to connect to. Run the operator in a pod, or set KUBECONFIG. ({error})")


if __name__ == "__main__":
    main()
