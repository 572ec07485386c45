"""Checks one entry of a batch file once, and then adds its job for any row to a Batch."""

import os
from collections.abc import Mapping
from typing import Any

from batchyard.api import session
from batchyard.api.batch import Batch
from batchyard.api.files import File, Temp
from batchyard.api.job import Job
from batchyard.api.targets import target_finder
from batchyard.batch_file.each.sources import as_list
from batchyard.batch_file.entry import scripts
from batchyard.batch_file.entry.functions import NamedFunction
from batchyard.batch_file.entry.links import Link, Made, flat, split_reference
from batchyard.batch_file.entry.naming import naming_places
from batchyard.batch_file.entry.options import WrittenOptions, texts_in
from batchyard.batch_file.names.patterns import Maker, Pattern, Values
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.names.scope import NameFault
from batchyard.readers import batch_file as written
from batchyard.readers.nodes import Node
from batchyard.readers.text import quoted
from batchyard.readers.typed import Text

_HIDE_VARIABLES = frozenset(("setup", "shell", "strict", "image", "secrets", "on"))
"""With one of these options, a script may get variables that the batch file does not show."""


class Prepared:
    """An entry with its names resolved. It can be used only if `resolver` saw no failure."""

    def __init__(
        self,
        made: Made,
        entry: written.Entry,
        resolver: Resolver,
        defaults: Mapping[str, Node],
        earlier: "Mapping[str, Prepared]",
        root: str,
    ) -> None:
        self.made, self.entry, self.resolver, self.scope = made, entry, resolver, made.scope
        self._earlier = earlier
        self._passed: list[int] = []
        self.passed_items = 0
        """How many items the top-level lists have that each of its jobs gets."""
        self.links: list[Link] = []
        self.published: list[Pattern] = []
        self.splits: dict[int, Link] = {}
        """For each source that lists a job's directory, the link to that job."""

        self._function = self._find_function(root)
        for at, source in enumerate(self.scope.sources):
            if source.split and self._is_known(source.split.source):
                with resolver.checking(source.split.line):
                    self.splits[at] = self._split_link(at, source.split)
        self.name = resolver.pattern(entry.name) if entry.name else None
        self._log = resolver.pattern(entry.log, counts=False) if entry.log else None
        self._inputs = {str(n): self._input(n, value) for n, value in entry.inputs.items()}
        self._outputs = {str(n): self._output(n, value) for n, value in entry.outputs.items()}
        self._params = {str(n): self._param(value) for n, value in entry.params.items()}
        self._after = _flattened([self._fetcher("after", n, None) for n in as_list(entry.after)])
        self._options = WrittenOptions(entry.options, resolver)
        self._pass_what_is_named(defaults, root)

        shown = [self.name] if self.name else self.published
        linked = [at for link in self.links if link.word != "after" for at in link.naming]
        made.naming = naming_places(
            self.scope,
            [place for pattern in shown for place in pattern.names],
            [*linked, *self._passed, *resolver.used],
        )

    @property
    def reads_its_splits(self) -> bool:
        """Whether its jobs take the files that they are made for, and not only their names."""
        spans = self.scope.spans()
        return all(span[0] in self._passed for source, span in spans if source.split)

    def add_job(self, batch: Batch, name: str, values: Values) -> Job:
        """Raises RowFault when the row cannot be one."""
        params = {key: make(values) for key, make in self._params.items()}
        arguments: dict[str, Any] = self._options.fill(values) | {
            "name": name,
            "inputs": {key: make(values) for key, make in self._inputs.items()},
            "outputs": {key: make(values) for key, make in self._outputs.items()},
            "after": self._after(values),
        }
        if self._log:
            arguments["log"] = self._log.fill_output(values, "its log", self.scope.cells)
        if self._function is None:
            return batch.shell(str(self.entry.run), params=params, **arguments)
        params = {key: self._function.fitted(key, value) for key, value in params.items()}
        return batch.python(self._function.function, params=params, **arguments)

    def _find_function(self, root: str) -> NamedFunction | None:
        entry = self.entry
        if (entry.run is None) == (entry.python is None):
            self.resolver.fault(entry.line, "it needs run (a script) or python, and not both")
        elif entry.python is not None:
            try:
                return NamedFunction(entry.python, root)
            except LookupError as error:
                self.resolver.fault(entry.python.line, str(error))
        return None

    def _input(self, name: str, value: written.Input | list[written.Input]) -> Maker:
        if isinstance(value, list):
            return _flattened([self._input(name, item) for item in value])
        if isinstance(value, written.From | written.All):
            return self._reference(value, wants_file=True)
        what = f"input {quoted(name)}"
        if isinstance(value, Text):
            path = self.resolver.pattern(value)
            return lambda values: path.fill_path(values, what)
        path, suffixes = self.resolver.pattern(value.path), list(map(str, value.suffixes))
        return lambda values: File(
            path.fill_path(values, what, value.optional), suffixes=suffixes, optional=value.optional
        )

    def _output(self, name: str, value: written.Output | list[written.Output]) -> Maker:
        if isinstance(value, list):
            return _flattened([self._output(name, item) for item in value])
        what, cells = f"output {quoted(name)}", self.scope.cells
        kind: Any = Temp
        if isinstance(value, written.TempFile):
            path = self.resolver.pattern(value.temp)
        else:
            kind, path = (
                File,
                self.resolver.pattern(value if isinstance(value, Text) else value.path),
            )
            self.published.append(path)
        if isinstance(value, Text):
            return lambda values: path.fill_output(values, what, cells)
        suffixes = list(map(str, value.suffixes))
        return lambda values: kind(
            path.fill_output(values, what, cells), suffixes=suffixes, optional=value.optional
        )

    def _param(self, value: Any) -> Maker:
        if isinstance(value, written.From | written.All):
            return self._reference(value, wants_file=False)
        if isinstance(value, list):
            return _flattened([self._param(item) for item in value])
        if isinstance(value, dict):
            makers = {str(key): self._param(item) for key, item in value.items()}
            return lambda values: {key: make(values) for key, make in makers.items()}
        return self.resolver.pattern(value, free=True).fill

    def _link(self, word: str, reference: Text, by: written.By) -> Link:
        name, output = split_reference(reference, self._earlier)
        output = "" if word == "after" else output
        self.links.append(
            Link(word, self._earlier[name].made, output, self.scope, by, reference.line)
        )
        return self.links[-1]

    def _fetcher(self, word: str, reference: Text, by: written.By) -> Maker:
        if self._is_known(reference):
            with self.resolver.checking(reference.line):
                return self._link(word, reference, by).fetch
        return lambda values: None

    def _is_known(self, reference: str) -> bool:
        """If not, that has been reported."""
        return split_reference(reference, self._earlier)[0] in self._earlier

    def _reference(self, value: written.From | written.All, *, wants_file: bool) -> Maker:
        if not self._is_known(value.source):
            return lambda values: None
        name, output = split_reference(value.source, self._earlier)
        producer, line = self._earlier[name].entry, value.source.line
        if wants_file and not output:
            example = quoted(f"{name}.{next(iter(producer.outputs), 'OUTPUT')}")
            self.resolver.fault(
                line, f"an input names an output, as in {example}; a value goes under params"
            )
        elif not wants_file and (output or producer.python is None):
            self.resolver.fault(
                line, "a param can take only a Python job's value; a file goes under inputs"
            )
        word = "from" if isinstance(value, written.From) else "all"
        return self._fetcher(word, value.source, value.by)

    def _split_link(self, at: int, split: written.FilesFrom) -> Link:
        name, output = split_reference(split.source, self._earlier)
        made = self._earlier[name].entry.outputs.get(output)
        path = getattr(made, "path", None) or getattr(made, "temp", made)
        if not isinstance(path, str) or not path.endswith("/"):
            raise NameFault(
                f"{quoted(split.source)} must be a directory output, whose path ends in a slash"
            )
        # First in `each`, it has nothing to match by, so only a lone producer will do.
        link = self._link("from", split.source, split.by if at or split.by else [])
        if any(place >= self.scope.starts[at] for place in link.own_places):
            raise NameFault("in each, what these files are matched by must come before them")
        return link

    def _pass_what_is_named(self, defaults: Mapping[str, Node], root: str) -> None:
        """Adds the columns and top-level params that the script or the function asks for."""
        entry, scope = self.entry, self.scope
        options = {**defaults, **entry.options}
        own = {*self._inputs, *self._outputs, *self._params}
        if self._function:
            asker, named = "the function takes", self._function.parameters
            needed = self._function.required
        else:
            lists = [name for name, value in _declared(entry) if _is_list(value)]
            own |= {f"{name}_{end}" for name in lists for end in ("file", "keys", "keys_file")}
            for env in (defaults.get("env"), entry.options.get("env")):
                own |= set(env.value) if env and isinstance(env.value, dict) else set()
            code = "\n".join([entry.run or "", *texts_in(options.get("setup"))])
            asker, named = "the script reads", scripts.named_variables(code)
            named = [name for name in named if name not in scripts.INHERITED]
            named += [source.variables[0] for source in scope.sources if source.files]
            needed = []
            if scope.sources and _HIDE_VARIABLES.isdisjoint(options):
                needed = scripts.needed_variables(code)
            if entry.run and "shell" not in options:
                self._refuse_braces(entry.run, {*own, *scope.variables, *scope.params})
        for name in dict.fromkeys(named):
            with self.resolver.checking((entry.python or entry.run or Text()).line):
                if name in own or self._pass(name) or name not in needed:
                    continue
                if self._function or not _may_be_inherited(name, root):
                    raise NameFault(f"{asker} {quoted(name)}, but {scope.missing(name)}")
        for name in as_list(entry.uses):
            with self.resolver.checking(name.line):
                if name not in own and not self._pass(str(name)):
                    raise NameFault(scope.missing(name))

    def _refuse_braces(self, script: Text, known: set[str]) -> None:
        """Every job would get the same literal text, and might well succeed."""
        for name in scripts.braced_names(script):
            if name in known:
                self.resolver.fault(
                    script.line,
                    f"{{{name}}} is not filled in in a script, where values are variables: "
                    f'write "${name}", or put the braces in single quotes to keep them',
                )

    def _pass(self, name: str) -> bool:
        scope = self.scope
        # "$sample_$lane" is a slip that should fail, not find the column "sample".
        if (place := scope.find(name, loosely=name == name.strip("_"))) is not None:
            is_file = any(source.files and span[0] == place for source, span in scope.spans())
            (self._inputs if is_file else self._params)[name] = lambda values: values[place]
            self._passed.append(place)
            return True
        if name not in scope.params and isinstance(
            scope.params.get(name.removesuffix("_file")), list
        ):
            name = name.removesuffix("_file")
        if name in scope.params:
            self._params[name] = lambda values: scope.params[name]
            self.passed_items += len(value) if isinstance(value := scope.params[name], list) else 0
        return name in scope.params


def _may_be_inherited(variable: str, root: str) -> bool:
    """Whether a script may get a variable from the environment, or from its target's defaults."""
    defaults = target_finder(root, session.current.on)("").defaults
    if variable in os.environ or variable in defaults.get("env", ()):
        return True
    return not _HIDE_VARIABLES.isdisjoint(defaults)


def _declared(entry: written.Entry) -> list[tuple[str, object]]:
    return [*entry.inputs.items(), *entry.outputs.items(), *entry.params.items()]


def _is_list(value: object) -> bool:
    """Whether a script may get it as a list. What `from` gives is one if that output is."""
    return isinstance(value, list | dict | written.All | written.From)


def _flattened(makers: list[Maker]) -> Maker:
    return lambda values: flat([make(values) for make in makers])
