"""The logins of web addresses. They are taken out of an address as it comes in, so that no stored file can hold one."""

import json
import os
import re

VARIABLE = "COUPLFORMER_LOGINS"  # in the environment, which loader processes and workers are given
ADDRESS = re.compile(r"(?P<scheme>https?://)(?:(?P<login>[^/]*)@)?(?P<host>[^/]*)(?P<path>.*)", re.DOTALL)


def take_login(text: str) -> str:
    """Remember an address's `user:password@` for its host, and return the address without it."""
    if not (found := ADDRESS.fullmatch(text)) or found["login"] is None:
        return text
    os.environ[VARIABLE] = json.dumps(_known() | {found["scheme"] + found["host"]: found["login"]})
    return found["scheme"] + found["host"] + found["path"]


def with_login(uri: str) -> str:
    """Return the address to send a request to."""
    if (found := ADDRESS.fullmatch(uri)) and (login := _known().get(found["scheme"] + found["host"])):
        return f"{found['scheme']}{login}@{found['host']}{found['path']}"
    return uri


def _known() -> dict[str, str]:
    return json.loads(os.environ.get(VARIABLE, "{}"))
