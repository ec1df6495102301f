"""Runs the operator, in a pod or against KUBECONFIG."""

import asyncio
import logging
import sys
from importlib.metadata import version

import kopf
from kubernetes.aio.config import ConfigException
from pydantic_settings import BaseSettings, SettingsConfigDict

from finetune_operator import handlers
from finetune_operator.backends.agents import agent_session
from finetune_operator.backends.kube import Kube
from finetune_operator.controller import Controller


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FINETUNE_")

    worker_image: str = f"finetune-worker:{version('finetune-operator')}"


async def _operate(settings: Settings) -> None:
    kube = await Kube.connect()
    async with agent_session() as session:
        controller = Controller(kube, session, settings.worker_image)
        try:
            await kopf.operator(
                registry=handlers.registry(controller, kube),
                settings=handlers.settings(),
                # Given, because kopf would look up the user's name, which a container's uid may not have.
                identity="finetune-operator",  # type: ignore[arg-type]
                standalone=True,
                clusterwide=True,
            )
        finally:
            await controller.stop()
            await kube.close()


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(levelname)s %(message)s")
    # It would log each event of each object.
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    try:
        asyncio.run(_operate(Settings()))
    except ConfigException as error:
        sys.exit(f"There is no cluster to connect to. Run the operator in a pod, or set KUBECONFIG. ({error})")


if __name__ == "__main__":
    main()
