"""Checks one entry of a batch file once, and then adds its job for any row to a Batch."""

import os
import re
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from batchyard.api import session
from batchyard.api.batch import Batch
from batchyard.api.job import Job
from batchyard.api.targets import target_finder
from batchyard.batch_file.each.conditions import conditions_of, tests_of
from batchyard.batch_file.entry import scripts
from batchyard.batch_file.entry.functions import NamedFunction
from batchyard.batch_file.entry.links import Made, Row
from batchyard.batch_file.entry.naming import naming_places
from batchyard.batch_file.entry.options import LayeredOptions, texts_in
from batchyard.batch_file.entry.variables import Variables
from batchyard.batch_file.names.patterns import Maker, Params
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.names.scope import NameFault
from batchyard.readers import batch_file as written
from batchyard.readers.batch_file import as_list
from batchyard.readers.text import quoted
from batchyard.readers.typed import Text

_HIDE_VARIABLES = frozenset(("setup", "shell", "strict", "image", "conda", "secrets", "on"))
"""With one of these options, a script may get variables that the batch file does not show."""


class Prepared:
    """An entry with its names resolved. It can be used only if `resolver` saw no failure."""

    def __init__(self, made: Made, resolver: Resolver, earlier: Mapping[str, Made]) -> None:
        self.made, self.resolver, self.scope = made, resolver, made.scope
        member = made.member
        entry = self.entry = member.entry
        self.passed: list[int] = []
        """The places of the variables that reach the job because it names them."""
        self.passed_items = 0
        """How many items the top-level lists have that each of its jobs gets."""
        variables = self.variables = Variables(resolver, earlier)
        self.splits: dict[int, Maker] = {}
        """For each source that another job's output gives, what fetches that output."""

        self._function = self._find_function()
        for at, source in enumerate(self.scope.sources):
            if split := source.split:
                with resolver.within(split.reference.module).checking(split.reference.line):
                    self.splits[at] = variables.split(at, split)
        self.tests = [
            test
            for module, word, condition in conditions_of(member)
            for test in tests_of(word, condition, resolver.within(module))
        ]
        self.name = resolver.pattern(entry.name) if entry.name else None
        self._log = resolver.pattern(entry.log, counts=False) if entry.log else None
        self._inputs = {str(n): variables.input(n, value) for n, value in entry.inputs.items()}
        self._outputs = {str(n): variables.output(n, value) for n, value in entry.outputs.items()}
        before = len(resolver.used)
        self._params = {str(n): variables.param(value) for n, value in entry.params.items()}
        self.in_params = resolver.used[before:]
        """The places of the variables in its own params."""
        self._after = variables.after(entry.after)
        self._options = LayeredOptions(member, resolver)
        self._pass_what_is_named()

        shown = [self.name] if self.name else variables.published
        linked = [at for link in variables.links if link.word != "after" for at in link.naming]
        made.naming = naming_places(
            self.scope,
            [place for pattern in shown for place in pattern.names],
            [*linked, *self.passed, *resolver.used],
        )

    @property
    def reads_its_splits(self) -> bool:
        """Whether its jobs take the files that they are made for, and not only their names."""
        spans = self.scope.spans()
        return all(
            span[0] in self.passed for source, span in spans if source.split and source.files
        )

    def add_job(self, batch: Batch, name: str, row: Row) -> Job:
        """Raises RowFault when the row cannot be one."""
        values, refusals = row.values, self.variables.refusals
        refusals[:] = [row.refusal] if row.refusal else []
        params = {key: make(values) for key, make in self._params.items()}
        options, files_folder = self._options.fill(values)
        arguments: dict[str, Any] = options | {
            "name": name,
            "inputs": {key: make(values) for key, make in self._inputs.items()},
            "outputs": {key: make(values) for key, make in self._outputs.items()},
            "after": self._after(values),
        }
        if self._log:
            arguments["log"] = self._log.fill_output(values, "its log", self.scope.cells)
        if self._function is None:
            job = batch.shell(str(self.entry.run), params=params, **arguments)
        else:
            params = {key: self._function.fitted(key, value) for key, value in params.items()}
            job = batch.python(self._function.function, params=params, **arguments)
        if refusals:
            batch._drafter.amend(job._index, refusal=refusals[0])
        if self.made.member.module.caller:
            placed = job._spec.options
            if files_folder:
                files = tuple(os.path.normpath(f"{files_folder}/{path}") for path in placed.files)
                placed = structs.replace(placed, files=files, files_folder=files_folder)
            batch._drafter.amend(job._index, group=self.made.name, options=placed)
        return job

    def _find_function(self) -> NamedFunction | None:
        entry, module = self.entry, self.made.member.module
        shell = entry.options.get("shell")
        if (
            shell
            and not entry.python
            and (not entry.run or re.search(r"[\n|>]", str(shell.value).strip()))
        ):
            cause = "shell names the program that runs a script, such as zsh; write the script under run"
            self.resolver.fault(shell.line, f'{cause}, with "$name" in place of {{input.name}}')
        elif (entry.run is None) == (entry.python is None):
            self.resolver.fault(entry.line, "it needs run (a script) or python, and not both")
        elif entry.python is not None:
            try:
                folder = os.path.normpath(os.path.join(module.root, module.folder))
                return NamedFunction(entry.python, folder)
            except LookupError as error:
                self.resolver.fault(entry.python.line, str(error))
        return None

    def _pass_what_is_named(self) -> None:
        """Adds the columns and top-level params that the script or the function asks for."""
        entry, scope, module = self.entry, self.scope, self.made.member.module
        layers = [(module, entry.options), *((m, m.defaults) for m in module.outwards())][::-1]
        options = {name: node for _, nodes in layers for name, node in nodes.items()}
        own = {*self._inputs, *self._outputs, *self._params}
        if self._function:
            asker, named = "the function takes", self._function.parameters
            needed = self._function.required
        else:
            lists = [name for name, value in _declared(entry) if _is_list(value)]
            own |= {f"{name}_{end}" for name in lists for end in ("file", "keys", "keys_file")}
            for env in (nodes.get("env") for _, nodes in layers):
                own |= set(env.value) if env and isinstance(env.value, dict) else set()
            code = "\n".join([entry.run or "", *texts_in(options.get("setup"))])
            # Setup lines that a caller wrote get that caller's params.
            writer = next((m for m, nodes in reversed(layers) if "setup" in nodes), module)
            if writer is not module:
                for name in scripts.named_variables("\n".join(texts_in(options["setup"]))):
                    if name not in own and self._pass_param(name, writer.params):
                        own.add(name)
            asker, named = "the script reads", scripts.named_variables(code)
            named = [name for name in named if name not in scripts.INHERITED]
            named += [source.variables[0] for source in scope.sources if source.files]
            needed = []
            if scope.sources and _HIDE_VARIABLES.isdisjoint(options):
                needed = scripts.needed_variables(code)
            if entry.run and "shell" not in options:
                refuse_braces(self.resolver, entry.run, {*own, *scope.variables, *scope.params})
        for name in dict.fromkeys(named):
            with self.resolver.checking((entry.python or entry.run or Text()).line):
                if name in own or self._pass(name):
                    continue
                if name in module.inputs and (
                    self._function or name in scripts.needed_variables(code)
                ):
                    raise NameFault(
                        f"{asker} {quoted(name)}; write inputs: {{{name}: {{input: {name}}}}}"
                    )
                if name in needed and (self._function or not _may_be_inherited(name, module.root)):
                    raise NameFault(f"{asker} {quoted(name)}, but {scope.missing(name)}")
        for name in as_list(entry.uses):
            with self.resolver.checking(name.line):
                if name not in own and not self._pass(str(name)):
                    raise NameFault(scope.missing(name))

    def _pass(self, name: str) -> bool:
        scope = self.scope
        # "$sample_$lane" is a slip that should fail, not find the column "sample".
        if (place := scope.find(name, loosely=name == name.strip("_"))) is not None:
            is_file = any(source.files and span[0] == place for source, span in scope.spans())
            (self._inputs if is_file else self._params)[name] = lambda values: values[place]
            self.passed.append(place)
            return True
        return self._pass_param(name, scope.params)

    def _pass_param(self, name: str, params: Params) -> bool:
        if name not in params and isinstance(params.get(name.removesuffix("_file")), list):
            name = name.removesuffix("_file")
        if name in params:
            self._params[name] = lambda values: params[name]
            self.passed_items += 0 if isinstance(params[name], str) else len(params[name])
        return name in params


def refuse_braces(resolver: Resolver, script: Text, known: set[str]) -> None:
    """Every job would get the same literal text, and might well succeed."""
    for name in scripts.braced_names(script):
        head, dot, _ = name.partition(".")
        if dot and name in known and isinstance(resolver.scope.params.get(head), dict):
            short = name.rpartition(".")[2]
            resolver.fault(
                script.line,
                f"{{{name}}} is not filled in in a script, where values are variables: "
                f'write params: {{{short}: "{{{name}}}"}} in the job, and "${short}" here',
            )
        elif not dot and name in known:
            resolver.fault(
                script.line,
                f"{{{name}}} is not filled in in a script, where values are variables: "
                f'write "${name}", or put the braces in single quotes to keep them',
            )


def _may_be_inherited(variable: str, root: str) -> bool:
    """Whether a script may get a variable from the environment, or from its target's defaults."""
    target = target_finder(root, session.current.on)("")
    return variable in os.environ or any(
        variable in options.get("env", ()) or not _HIDE_VARIABLES.isdisjoint(options)
        for options in (target.defaults, *(options for _, options in target.jobs))
    )


def _declared(entry: written.Entry) -> list[tuple[str, object]]:
    return [*entry.inputs.items(), *entry.outputs.items(), *entry.params.items()]


def _is_list(value: object) -> bool:
    """Whether a script may get it as a list. What `from` gives is one if that output is."""
    return isinstance(value, list | dict | written.All | written.From | written.ModuleInput)
