"""Keeps the pod's secrets out of its reports, which end up in a status and in events, and out of its stored logs."""

import re
from collections.abc import Mapping

# The node agent cannot tell which variables came from a Secret, so it hides all but these, paths and short values.
_PUBLIC = re.compile(r"FINETUNE_.*|KUBERNETES_.*|HOSTNAME|AWS_ENDPOINT_URL|AWS_(DEFAULT_)?REGION|HF_ENDPOINT")
_SECRET = re.compile(r"TOKEN|SECRET|KEY|PASS|CREDENTIAL|_PWD?$|AUTH(?!OR)", re.IGNORECASE)
# Such a variable says where a secret is. Hiding its beginning would hide every path that begins alike.
_PLACE = re.compile(r"_(FILE|PATH|DIR|SOCK|CREDENTIALS)$", re.IGNORECASE)
_SHORTEST_SECRET, _SHORTEST_OTHER, _SHORTEST_START = 4, 12, 48
_USER_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")
# These need not be in the environment: a Hub token may come from a file, and a signed URL from a server.
_KNOWN_SHAPES = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|(?:(?<=Signature=)|(?<=Security-Token=)|(?<=Bearer ))[\w%+/=~.-]{16,}"
)


class Redactor:
    def __init__(self, environment: Mapping[str, str]) -> None:
        hidden = [
            # Each line is hidden by itself, since an exception may quote only one, or show the line break as an escape.
            (line.strip(), name)
            for name, value in environment.items()
            for line in value.splitlines()
            if _is_hidden(name, line.strip())
        ]
        self._hidden = sorted(hidden, key=lambda pair: -len(pair[0]))

    def __call__(self, text: str) -> str:
        for value, name in self._hidden:
            text = text.replace(value, f"${name}")
            # A value's beginning is hidden too, because messages are cut to length before they get here.
            start = value[: _SHORTEST_OTHER if _SECRET.search(name) else _SHORTEST_START]
            text = f"${name}".join(re.split(rf"{re.escape(start)}\S*", text)) if start != value else text
        return _KNOWN_SHAPES.sub("[hidden]", _USER_IN_URL.sub("", text))


def _is_hidden(name: str, value: str) -> bool:
    if _SECRET.search(name) and not (_PLACE.search(name) and value.startswith("/")):
        return len(value) >= _SHORTEST_SECRET and value.lower() not in ("true", "false")
    return len(value) >= _SHORTEST_OTHER and not value.startswith("/") and not _PUBLIC.fullmatch(name)
