"""kopf's part: it watches jobs and their pods, and wakes the controller. Nothing is decided or stored here."""

from typing import Any

import kopf

from finetune_api import GROUP, PLURAL, VERSION
from finetune_operator.controller import Controller
from finetune_operator.manifests import JOB_NAME_LABEL


def registry(controller: Controller) -> kopf.OperatorRegistry:
    handlers = kopf.OperatorRegistry()

    @kopf.on.login(registry=handlers)
    async def login(**arguments: Any) -> kopf.ConnectionInfo | None:
        return await kopf.login_via_async_client(**arguments)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=handlers)
    async def job_changed(meta: kopf.Meta, **_: Any) -> None:
        controller.wake(meta["namespace"], meta["name"])

    @kopf.on.event("v1", "pods", labels={JOB_NAME_LABEL: kopf.PRESENT}, registry=handlers)
    async def pod_changed(meta: kopf.Meta, **_: Any) -> None:
        controller.wake(meta["namespace"], meta["labels"][JOB_NAME_LABEL])

    return handlers


def settings() -> kopf.OperatorSettings:
    chosen = kopf.OperatorSettings()
    # The handler's `labels` only filters what has already been sent.
    chosen.watching.label_selectors["v1", "pods"] = JOB_NAME_LABEL
    # Ends a watch whose connection has died without a word.
    chosen.watching.server_timeout, chosen.watching.client_timeout = 300, 330
    # Each of these would need rights that the operator does without.
    chosen.scanning.disabled = True
    chosen.posting.enabled = False
    return chosen
