"""Names the jobs that have no name: by their published outputs or what they are, not by position."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import sha256

from batchyard.core.call import Call, Need, spelt
from batchyard.core.fingerprint import digest, option_parts
from batchyard.core.options import Options
from batchyard.core.spec import JobSpec, ResultOf, Variable

TEMP = "\0"
"""Stands for a job's folder of Temps until the job has its name."""
_COMMAND = re.compile(
    r"^\s*(?!set |cd |export |mkdir )(?:[\w./-]*/)?([A-Za-z][\w.+-]{0,30})(?:\s|$)", re.M
)


@lru_cache(maxsize=64)
def _first_command(script: str) -> str:
    match = _COMMAND.search(script, 0, 2000)
    return match[1] if match else "shell"


class Namer:
    def __init__(
        self, specs: Sequence[JobSpec], would_replace: Callable[[str, bool], bool]
    ) -> None:
        self._specs, self._would_replace = specs, would_replace
        self._counts: dict[str, int] = {}

    def give_back(self, name: str) -> None:
        """The job that got this name last was refused."""
        if self._counts.get(name) == 1:
            del self._counts[name]
        elif self._counts.get(stem := name.rpartition("#")[0]):
            self._counts[stem] -= 1

    def _taken(self, result: Need | ResultOf) -> str:
        return self._specs[result.job].name + spelt(result.keys)

    def name(
        self,
        options: Options,
        script: str,
        call: Call | None,
        inputs: tuple[Variable, ...],
        outputs: tuple[Variable, ...],
        params: tuple[Variable, ...],
    ) -> tuple[str, str]:
        """A name, with a count among identical jobs, and a group."""
        group = call.function.label if call else _first_command(script)
        name = ""
        for variable in outputs:
            for file in variable.items:
                if file.path[0] != TEMP and (not name or file.path < name):
                    name = file.path
        is_output = bool(name)
        if not name:
            what = call.function.identity + call.digest if call else script
            if inputs or outputs or params or options.given or (call and call.needs):
                results = [self._taken(need) for need in call.needs] if call else []
                values = [
                    (
                        v.name,
                        v.keys,
                        [self._taken(i) if type(i) is ResultOf else i for i in v.items],
                    )
                    for v in params
                ]
                files = [(v.name, [file.path for file in v.items]) for v in inputs + outputs]
                rest = (results, values, files, option_parts(options), options.files)
                what += digest(rest) if any(rest) else ""
            name = f"{group}/{sha256(what.encode()).hexdigest()[:12]}"
        return (name if self._would_replace(name, is_output) else self.counted(name)), group

    def counted(self, name: str) -> str:
        """`name` for the first job that would have it, and with a count for the later ones."""
        count = self._counts[name] = self._counts.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"
