"""Has the httpx clients of a process share their certificates, which take about 40 ms and 3 MB to load for each."""

import os
import ssl
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from finetune_worker.compat.patching import replace


def share_certificates() -> None:
    """Loads them now for httpx and httpx2, where imported. Each client would load its own, even for plain HTTP."""
    for library in ("httpx", "httpx2"):
        if f"{library}._transports.default" in sys.modules:
            _share_in(library)


@cache
def _share_in(library: str) -> None:
    # Only the transports are patched, so a context that the user asks for, and may change, is still a new one.
    transports = sys.modules[f"{library}._transports.default"]
    create: Callable[..., ssl.SSLContext] = transports.create_ssl_context

    @cache
    def shared(*_variables: str | None) -> ssl.SSLContext:
        return create()

    def create_or_share(**options: Any) -> ssl.SSLContext:
        if options == {"verify": True, "cert": None, "trust_env": True}:
            return shared(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        return create(**options)

    replace(transports, "create_ssl_context", create_or_share)
    create_or_share(verify=True, cert=None, trust_env=True)
