"""kopf's part: it watches jobs and their pods, and tells the controller. Nothing is decided or stored here."""

import itertools
from typing import Any

import kopf

from finetune_api import GROUP, PLURAL, VERSION
from finetune_operator.backends.kube import Kube
from finetune_operator.controller import Controller
from finetune_operator.manifests import JOB_NAME_LABEL


def registry(controller: Controller, kube: Kube) -> kopf.OperatorRegistry:
    handlers = kopf.OperatorRegistry()

    @kopf.on.login(registry=handlers)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        # kopf's own logins choose a cluster by other rules, and might watch one while the passes act on another.
        configuration = kube.configuration
        header = await configuration.get_api_key_with_prefix("BearerToken", alias="authorization")
        scheme, _space, token = (header or "").strip().rpartition(" ")
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            scheme=scheme or None,
            token=token or None,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
            proxy_url=configuration.proxy,
        )

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=handlers)
    async def job_changed(event: kopf.RawEvent, **_: Any) -> None:
        controller.job_changed(dict(event["object"]), deleted=event["type"] == "DELETED")

    @kopf.on.event("v1", "pods", labels={JOB_NAME_LABEL: kopf.PRESENT}, registry=handlers)
    async def pod_changed(event: kopf.RawEvent, **_: Any) -> None:
        controller.pod_changed(dict(event["object"]), deleted=event["type"] == "DELETED")

    return handlers


def settings() -> kopf.OperatorSettings:
    chosen = kopf.OperatorSettings()
    # The handler's `labels` only filters what has already been sent.
    chosen.watching.label_selectors["v1", "pods"] = JOB_NAME_LABEL
    # Ends a watch whose connection has died without a word.
    chosen.watching.server_timeout, chosen.watching.client_timeout = 300, 330
    # By default it waits ever longer for an API server that is away, and then gives up.
    chosen.networking.error_backoffs = itertools.repeat(2)
    # An object's worker holds its last event until it ends, which for thousands of pods is much memory.
    chosen.queueing.idle_timeout = 0.01
    # Each of these would need rights that the operator does without.
    chosen.scanning.disabled = True
    chosen.posting.enabled = False
    return chosen
