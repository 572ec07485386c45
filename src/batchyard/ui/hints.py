"""Guesses from a failed job's script and stderr what its author should change."""

import os
import re
from collections.abc import Callable

from batchyard.core.report import Failure, Report
from batchyard.core.spec import JobSpec, files_of
from batchyard.journal.layout import Layout

_NOT_FOUND = (
    r"(?i)no such file|not found|can't open|cannot (open|access|stat|find)|could not (open|find)"
    r"|couldn't open|does not exist|failed to open|unable to open|no module named"
)
_UNSET = r"(\w+): (?:unbound variable|parameter not set)"
_EXISTS = (
    r"(?i)already exists?|file exists|(?:directory|folder|dir)\b.* exists|exists and|not empty"
)
_NOT_WRITABLE = r"(?i)read-only file system|permission denied"
_STAGE_IN = (
    'a job that writes beside its inputs needs stage_in="link", and one that edits them '
    'stage_in="copy"'
)


class _Case:
    """One failed job."""

    def __init__(self, spec: JobSpec, failure: Failure, code: int | None, layout: Layout) -> None:
        self.spec, self.failure, self.code, self.layout = spec, failure, code, layout
        self.lines = failure.stderr.splitlines()

    def says(self, pattern: str) -> list[str]:
        """The lines of its stderr that match, the last first."""
        return [line for line in reversed(self.lines) if re.search(pattern, line)]


def _full_disk(case: _Case) -> str | None:
    if case.says("No space left on device|Disk quota exceeded"):
        return "the disk is full; earlier outputs are as they were. Free some space and run again"
    return None


def _changed_input(case: _Case) -> str | None:
    if case.spec.options.stage_in == "copy":
        return None
    if re.search(r"was altered after job|must not write to its inputs", case.failure.message):
        return f"{_STAGE_IN}; the next run makes an altered file again"
    if "were changed or deleted during the run" in case.failure.message:
        return 'a job that changes its input needs a copy of its own: stage_in="copy"'
    for line in case.says(_NOT_WRITABLE):
        paths = (case.layout.absolute(path) for _, _, path in files_of(case.spec.inputs))
        if any(os.path.dirname(path) + "/" in line for path in paths):
            return _STAGE_IN
    return None


def _missing_index(case: _Case) -> str | None:
    """A file and its index are both inputs, but lie in two folders."""
    if case.spec.options.stage_in or not case.says(r"(?i)index|\.[bfc]r?ai\b|\.tbi\b"):
        return None
    places = [path.rpartition("/") for _, _, path in files_of(case.spec.inputs)]
    folders = {name: folder for folder, _, name in places}
    for folder, _, name in places:
        if folders.get(data := name.rpartition(".")[0], folder) != folder:
            return (
                f'"{data}" and "{name}" lie in two folders; stage_in="link" puts them side by side'
            )
    return None


def _split_path(case: _Case) -> str | None:
    spec = case.spec
    for variable, _, path in files_of(spec.inputs + spec.outputs) if not spec.call else ():
        words, name = case.layout.absolute(path).split(), variable.name
        unquoted = re.sub(r"\"[^\"\n]*\"|'[^'\n]*'", "", spec.script)
        if len(words) > 1 and re.search(rf"\$\{{?{name}\b", unquoted) and case.lines:
            quoted = f'"${name}"' if variable.shape == "one" else f'"${{{name}[@]}}"'
            return f"the path in ${name} has a space, at which the shell splits it; write {quoted}"
    return None


def _undeclared_file(case: _Case) -> str | None:
    """A file of the project that the job looked for in its scratch folder."""
    spec = case.spec
    for line in () if spec.options.cwd else case.says(_NOT_FOUND):
        line = re.sub(r"/[^'\"]*?[0-9a-f]/scratch/", "", line)
        words = re.findall(r"['\"‘`]([^'\"’]+)['\"’]", line)  # noqa: RUF001
        if "No module named" in line:
            words = [word.replace(".", "/") + ending for word in words for ending in (".py", "")]
        words += re.sub(r"^script: line \d+: ", "", line).split(": ")
        for word in words + re.findall(r"[\w./+-]+", line):
            path: str = os.path.normpath(word)
            is_declared = any((path + "/").startswith(f"{file}/") for file in spec.options.files)
            is_named = "/" in path or "." in path or spec.call or path in spec.script
            if is_named and not is_declared and not path.startswith(("/", ".")):
                if os.path.exists(os.path.join(case.layout.root, path)):
                    return (
                        f'"{path}" is in the project, but a job starts in an empty folder; '
                        f'add files=["{path}"], or declare it as an input or output'
                    )
    return None


def _pasted_path(case: _Case) -> str | None:
    """A path in the project that the script spells out, as an f-string does, and did not find."""
    for line in case.says(_NOT_FOUND):
        found = re.search(re.escape(case.layout.root) + r"/([^\s'\":]+)", line)
        if found and found[0] in case.spec.script:
            path = os.path.basename(found[1]) if found[1].startswith(".") else found[1]
            return (
                f'the path of "{path}" is pasted into the script, so the job neither waits for it '
                "nor is given it; declare it as an input or output, and use that variable"
            )
    return None


def _existing_directory(case: _Case) -> str | None:
    directories = [(v.name, p) for v, file, p in files_of(case.spec.outputs) if file.directory]
    for line in case.says(_EXISTS):
        for name, path in directories:
            if os.path.basename(path) in line or "/" not in line:
                way = f"os.rmdir({name})" if case.spec.call else f'rmdir "${name}"'
                return (
                    f'the directory output "{name}" is created empty before the job starts, and '
                    f"the tool refuses one that exists; put {way} before it"
                )
    return None


def _long_command(case: _Case) -> str | None:
    if not case.says("Argument list too long") or case.spec.call:
        return None
    variables = (*case.spec.inputs, *case.spec.params)
    name = next((v.name for v in variables if v.shape != "one" and v.name in case.spec.script), "")
    if not name:
        return "a command was given more words than the system allows; pass them through xargs"
    return (
        f'the list "{name}" is too long for one command; the file "${name}_file" has one item a '
        f"line, for the tool's own flag or for xargs -d '\\n' TOOL < \"${name}_file\""
    )


def _activation(case: _Case) -> str | None:
    is_activating = re.search(r"(?:conda|mamba|source)\s+activate|bin/activate", case.spec.script)
    if is_activating and case.says(r"(?i)(conda|mamba) init|initiali[sz]e your shell"):
        return (
            'a job\'s shell reads no .bashrc; put eval "$(conda shell.bash hook)" and the '
            "activation in the option setup"
        )
    for line in case.says(_UNSET) if is_activating else ():
        if not line.startswith("script: ") or re.findall(_UNSET, line)[0] not in case.spec.script:
            return (
                "activation scripts read variables that are not set, and a job runs under set -u; "
                "move `conda activate` to the option setup, or put set +u before it"
            )
    return None


def _by_reason(case: _Case) -> str | None:
    reason = case.failure.reason
    if reason == "exit" and case.code == 141 and not case.spec.call:
        return (
            "a broken pipe: a program was still writing when the next one (head?) had stopped "
            "reading. If that is intended, set strict=False"
        )
    if reason == "memory" and case.spec.options.later_memory:
        return "ask for more memory: each retry gets the next size in the list, and none beyond it"
    if reason == "memory":
        return "ask for more memory, or set retries: each retry after this gets twice as much"
    if reason == "exit" and (match := re.search(_UNSET, case.failure.stderr)):
        return f'"${match[1]}" is not among its inputs, outputs, params or env'
    return None


def _braces(case: _Case) -> str | None:
    spec = case.spec
    is_scripts_own = case.failure.reason in ("exit", "missing-output")
    for variable in spec.inputs + spec.outputs + spec.params if is_scripts_own else ():
        name = variable.name
        if spec.options.shell == "bash" and f"{{{name}}}" in spec.script:
            if not re.search(rf"\$\{{?{name}\b", spec.script):
                return f'{{{name}}} is not filled in in a script; write "${name}" in its place'
    return None


_GUESSES: tuple[Callable[[_Case], str | None], ...] = (
    _full_disk,
    _changed_input,
    _long_command,
    _activation,
    _split_path,
    _undeclared_file,
    _pasted_path,
    _existing_directory,
    _missing_index,
    _by_reason,
    _braces,
)


def hint_for(spec: JobSpec, report: Report, layout: Layout) -> str | None:
    assert report.failure
    case = _Case(spec, report.failure, report.exit_code, layout)
    return next(filter(None, (guess(case) for guess in _GUESSES)), None)
