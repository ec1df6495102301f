"""Has the OpenAI clients of a process share their certificates, which take about 40 ms to load for each."""

import importlib
import os
import ssl
from functools import cache, wraps
from typing import Any

from finetune_worker.compat.patching import replace


def share_certificates() -> None:
    """Makes one TLS context the default of openai's HTTP clients. Each would load its own, even for plain HTTP."""
    import openai

    for client in (openai.DefaultHttpxClient, openai.DefaultAsyncHttpxClient):
        replace(client, "__init__", _with_shared_context(client))


def _with_shared_context(client: Any) -> Any:
    # That is httpx or httpx2, depending on openai's version.
    library, construct = client.__base__.__module__.partition(".")[0], client.__init__

    @wraps(construct)
    def construct_with_context(self: Any, **options: Any) -> None:
        # These options would change the context, or ask for another.
        if not options.keys() & {"verify", "cert", "trust_env", "http2"}:
            options["verify"] = _context(library, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        construct(self, **options)

    return construct_with_context


@cache
def _context(library: str, *_variables: str | None) -> ssl.SSLContext:
    return importlib.import_module(library).create_ssl_context()
