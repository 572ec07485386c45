"""Explains a container's failure by what its image lacks."""

from __future__ import annotations

import os
import re

from ..process import script
from ..setup.order import last_words
from .entry import arrays_used

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.records import Attempt, Status

_BASH_SYNTAX = (
    r"(?i)syntax error|bad substitution|illegal option|bad option"
    r"|\b(declare|mapfile|readarray|shopt|source|pushd|bash): not found|\[\[: not found"
)


def explain(attempt: Attempt, box: str, code: int, stderr: str) -> tuple[Status, str] | None:
    image = f'its image "{attempt["provisions"]["image"]}"'
    if not os.path.exists(f"{box}/started"):
        needed = "python3" if os.path.exists(f"{box}/inside.py") else "sh"
        return "setup", not_started(image, needed if "setup" not in attempt else "sh", stderr)
    if os.path.exists(f"{box}/no-cwd"):
        cwd = attempt["provisions"].get("cwd", attempt.get("cwd"))
        return "setup", f'its cwd "{cwd}" is not a folder in {image}, or in a mount'
    has_bash = not os.path.exists(f"{box}/no-bash")
    if not has_bash and "shell" not in attempt and (arrays := arrays_used(attempt)):
        return "setup", (
            f'{image} has no bash, and sh has no arrays; read the list from "${arrays[0]}_file", '
            "or use an image with bash"
        )
    if not has_bash and script.failed_in_setup(f"{box}/sh"):
        return "setup", f"its setup lines ended with exit code {code}, under sh"
    if script.failed_in_setup(box) and (has_bash or "shell" in attempt or "call" in attempt):
        return "setup", f"its setup lines ended with exit code {code}"
    ending = last_words(stderr)
    if not has_bash and "shell" not in attempt and re.search(_BASH_SYNTAX, ending):
        return "exit", f"{image} has no bash, so its script ran under sh, and failed"
    if code == 127 and (missing := re.findall(r"([^\s:]+): (?:command )?not found", ending)):
        return "exit", f'{image} has no command "{missing[-1]}"'
    return None


def not_started(image: str, program: str, stderr: str) -> str:
    words = last_words(stderr.replace("Run 'docker run --help' for more information", ""))
    if "executable file" in words and "not found" in words:
        return f'{image} has no "{program}", which is all that it needs: {words}'
    return f'a container of {image} could not start "{program}": {words}'
