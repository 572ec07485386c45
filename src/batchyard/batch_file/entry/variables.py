"""Turns an entry's inputs, outputs, params and `after` into what gives their values for a row."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from batchyard.api.files import File, Temp
from batchyard.batch_file.entry.links import Alternatives, Link, Made, flat
from batchyard.batch_file.names.module import Reference
from batchyard.batch_file.names.patterns import Maker, Pattern, RowFault, Values
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.names.scope import NameFault, Split
from batchyard.readers import batch_file as written
from batchyard.readers.batch_file import as_list
from batchyard.readers.text import quoted
from batchyard.readers.typed import Text

_NO_FILE = File("", optional=True)


class Variables:
    """`earlier` has the entries that may be referred to. That another is missing has been reported."""

    def __init__(self, resolver: Resolver, earlier: Mapping[str, Made]) -> None:
        self._resolver, self._earlier = resolver, earlier
        self.links: list[Link] = []
        self.published: list[Pattern] = []
        self.paths: list[Pattern] = []
        """Of all inputs and outputs."""
        self.doubtful: list[tuple[str, Pattern, Sequence[str]]] = []
        """The optional inputs that a cell or a param names, each with its suffixes."""
        self.refusals: list[str] = []
        """Why the row that was filled in last cannot run, although the others can."""

    def input(self, name: str, value: object) -> Maker:
        items, is_list = self._resolver.module.given(value)
        makers = [self._file(name, item, self._resolver.within(module)) for module, item in items]
        if is_list:
            return flattened(makers)
        return makers[0] if makers else lambda values: _NO_FILE

    def _file(self, name: str, value: written.Input, resolver: Resolver) -> Maker:
        if isinstance(value, written.From | written.All):
            return self._reference(value, resolver, wants_file=True)
        file = written.InputFile(value) if isinstance(value, Text) else value
        assert isinstance(file, written.InputFile)
        what, module, suffixes = (
            f"input {quoted(name)}",
            resolver.module,
            list(map(str, file.suffixes)),
        )
        pattern = resolver.pattern(file.path)
        self.paths.append(pattern)
        if file.optional is True and pattern.ends_in_name:
            self.doubtful.append((name, pattern, suffixes))
        may_be_own = module.folder and not file.path.startswith("{")

        def make(values: Values) -> object:
            path = pattern.fill_path(values, what, bool(file.optional))
            if may_be_own and path:
                own = module.beside(path)
                if os.path.lexists(os.path.join(module.root, own + "".join(suffixes[:1]))):
                    path = own
            if file is not value:
                return path
            is_optional = file.optional is True or bool(file.optional and not path)
            return File(path, suffixes=suffixes, optional=is_optional)

        return make

    def output(self, name: str, value: written.Output | list[written.Output]) -> Maker:
        if isinstance(value, list):
            return flattened([self.output(name, item) for item in value])
        what, cells = f"output {quoted(name)}", self._resolver.scope.cells
        path = self._resolver.pattern(path_of(value))
        self.paths.append(path)
        if not isinstance(value, written.TempFile):
            self.published.append(path)
        if isinstance(value, Text):
            return lambda values: path.fill_output(values, what, cells)
        kind = Temp if isinstance(value, written.TempFile) else File
        suffixes = list(map(str, value.suffixes))
        return lambda values: kind(
            path.fill_output(values, what, cells), suffixes=suffixes, optional=value.optional
        )

    def param(self, value: Any) -> Maker:
        if isinstance(value, written.From | written.All):
            return self._reference(value, self._resolver, wants_file=False)
        if isinstance(value, list):
            return flattened([self.param(item) for item in value])
        if isinstance(value, dict):
            makers = {str(key): self.param(item) for key, item in value.items()}
            return lambda values: {key: make(values) for key, make in makers.items()}
        return self._resolver.pattern(value, free=True).fill

    def after(self, names: written.Names) -> Maker:
        references = [
            self._resolver.module.reference(n)._replace(output="") for n in as_list(names)
        ]
        return flattened([self._fetcher("after", [one], None, False, []) for one in references])

    def split(self, at: int, split: Split) -> Maker:
        """Gives the output that the source at `at` lists or reads, or None if there is none."""
        reference, scope, before = split.reference, self._resolver.scope, len(self.links)
        if split.glob and reference.job in self._earlier:
            require_directory(reference)
        # First in `each`, it has nothing to match by, so only a lone producer will do.
        by = split.by if at or split.by else []
        fetch = self._fetcher("from", [reference], by, split.optional, None)
        if any(p >= scope.starts[at] for link in self.links[before:] for p in link.own_places):
            raise NameFault(
                "in each, list the source that these files are matched by before the files"
            )
        return fetch

    def _reference(
        self, value: written.From | written.All, resolver: Resolver, *, wants_file: bool
    ) -> Maker:
        references = list(map(resolver.module.reference, as_list(value.source)))
        word = "from" if isinstance(value, written.From) else "all"
        is_list = word == "all"
        if not references:
            resolver.fault(value.line, f"{word} is an empty list; name an output")
            return lambda values: None
        for reference in references:
            if reference.job not in self._earlier:
                continue
            producer = self._earlier[reference.job].member.entry
            is_list |= isinstance(producer.outputs.get(reference.output), list)
            check_kind(reference, resolver, wants_file=wants_file)
        absent: object = [] if is_list else _NO_FILE if wants_file else None
        return self._fetcher(word, references, value.by, value.optional, absent)

    def _fetcher(
        self,
        word: str,
        references: list[Reference],
        by: written.Columns,
        optional: bool,
        absent: object,
    ) -> Maker:
        """Fetches from the first of `references` that has a job for the row."""
        first = references[0]
        resolver = self._resolver.within(first.module)
        producers = [self._earlier[one.job] for one in references if one.job in self._earlier]
        links: list[Link] = []
        for one in references:
            if (made := self._earlier.get(one.job)) and not made.is_off:
                with resolver.checking(one.line):
                    links.append(Link(word, made, one, by, resolver))
        self.links += links
        choices: Sequence[Link | Alternatives] = links
        if word == "all" and len(links) > 1:
            with resolver.checking(first.line):
                choices = [alternatives := Alternatives(links)]
                if hidden := alternatives.hidden():
                    name = quoted(f"{hidden.job}.{hidden.output}".rstrip("."))
                    resolver.warn(
                        first.line,
                        "all takes each row from the first entry that has it, so it takes nothing "
                        f"from {name}; to take both, write a list of two alls",
                    )
        is_filtered = any(made.is_filtered for made in producers)
        splits = [s.split for made in producers for s in made.scope.sources if s.split]
        optional |= word == "all" and any(split.optional for split in splits)
        optional |= word == "after" and (is_filtered or any(made.is_late for made in producers))

        def fetch(values: Values) -> object:
            for choice in choices:
                if (found := choice.fetch(values)) is not None:
                    return found
            if optional:
                return absent
            asked = [link.described(values) for link in links]
            asked += [f"of {quoted(m.name)}, which has none" for m in producers if m.is_off]
            cause = f"{word} matches no job {', nor '.join(asked)}; "
            if any(made.is_late for made in producers):
                # What one sample's jobs made must not stop the other samples.
                self.refusals.append(cause + "if that is all right, add optional: true")
                return absent
            if is_filtered:
                cause += 'add optional: true, or give this job the same "when" condition'
                cause += f", or list another output under {word}"
            else:
                cause += "check by and the sheets"
            raise RowFault(cause, first.line, first.module.faults)

        return fetch


def check_kind(reference: Reference, resolver: Resolver, *, wants_file: bool) -> None:
    """An input takes an output, and a param a Python job's value."""
    name, output, line, module = reference
    producer = module.members[name].entry
    if wants_file and not output:
        own_name = name.removeprefix(module.prefix)
        example = quoted(f"{own_name}.{next(iter(producer.outputs), 'OUTPUT')}")
        resolver.fault(
            line, f"an input names an output, as in {example}; a value goes under params"
        )
    elif not wants_file and (output or producer.python is None):
        resolver.fault(line, "a param can take only a Python job's value; a file goes under inputs")


def require_directory(reference: Reference) -> None:
    output = reference.module.members[reference.job].entry.outputs.get(reference.output)
    if not output or isinstance(output, list) or not path_of(output).endswith("/"):
        name = f"{reference.job}.{reference.output}".removesuffix(".")
        raise NameFault(f"{quoted(name)} must be a directory output, whose path ends in a slash")


def path_of(output: written.Output) -> Text:
    if isinstance(output, Text):
        return output
    return output.temp if isinstance(output, written.TempFile) else output.path


def flattened(makers: list[Maker]) -> Maker:
    """A list leaves out what an optional `from` did not find."""
    return lambda values: [
        item for item in flat(make(values) for make in makers) if item is not _NO_FILE
    ]
