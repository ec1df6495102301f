"""Tells a repository that is not on the Hub from one request that the Hub, or a mirror of it, refuses."""

import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

# After one of these answers, asking again would not help.
REFUSALS = (400, 401, 403, 404, 410, 451)
_FILE = re.compile(r".*?/(?:resolve|resolve-cache/.+?)/(?:[0-9a-f]{40}|main)/(.+)")
_TIMEOUT_SECONDS = 10


def refused_file(error: HfHubHTTPError) -> str | None:
    match = _FILE.fullmatch(_path(error))
    return unquote(match[1]) if match else None


def has_any_file(repository: str, kind: str, revision: str, names: Iterable[str]) -> bool:
    for name in names:
        with suppress(Exception):  # The client's transport errors share no base class.
            url = hf_hub_url(repository, name, repo_type=kind, revision=revision)
            return bool(get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS))
    return False


def describe_refusal(error: HfHubHTTPError, other_cure: str) -> str:
    """Names the file or the request that was refused, of a repository that is there."""
    file, status = refused_file(error), error.response.status_code
    what = f"its file {file}" if file else f"the request {error.response.request.method} {_path(error)}"
    cure = "Check that HF_TOKEN may read it" if status in (401, 403) else "Check that HF_ENDPOINT, if set, serves that"
    return f"the Hub answers HTTP {status} for {what}. {cure}, or {other_cure}."


def _path(error: HfHubHTTPError) -> str:
    # The rest of the URL may hold a password or a signature.
    return urlsplit(str(error.response.request.url)).path
