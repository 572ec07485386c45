"""Shows what would be sent to providers, for `--show-requests`."""

import json
import shlex
from collections.abc import Iterable

from batchyard.backends.base import Request
from batchyard.core.text import printable


def _describe(request: Request) -> str:
    body = request.body
    if body.keys() != {"arguments", "script"}:
        return f"{request.operation} {json.dumps(body, indent=2, ensure_ascii=False)}"
    end = "END"
    while end in body["script"].splitlines():
        end += "_"
    return f"{shlex.join([request.operation, *body['arguments']])} <<'{end}'\n{body['script']}{end}"


def describe_requests(requests: Iterable[Request]) -> str:
    """A command with its script is written as in a shell, and a call to an API as JSON."""
    return printable("\n\n".join(map(_describe, requests)))
