"""`when`, `unless` and `where`: tests that a row must pass."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from batchyard.batch_file.names.module import Member, Module
from batchyard.batch_file.names.patterns import Pattern, RowFault, Values, placeholders
from batchyard.batch_file.names.resolver import Resolver
from batchyard.core.errors import nearest
from batchyard.core.options import parse_flag
from batchyard.readers import batch_file as written
from batchyard.readers.text import listed, quoted
from batchyard.readers.typed import Text


class Test(NamedTuple):
    places: Collection[int]
    """Those in a row that it looks at."""
    passes: Callable[[Values], bool]
    """Raises RowFault."""


def conditions_of(member: Member) -> Iterator[tuple[Module, str, written.Condition]]:
    """Those of the includes that bring it in, and then its own."""
    holders: list[tuple[Module, written.Include | written.Entry]] = [
        (m.caller, m.include) for m in member.module.outwards() if m.caller and m.include
    ]
    for module, holder in [*reversed(holders), (member.module, member.entry)]:
        for word, condition in (("when", holder.when), ("unless", holder.unless)):
            if condition != {}:
                yield module, word, condition


def is_switched_off(member: Member) -> bool:
    """Whether params alone rule out every row. Its sheets and files then need not exist."""
    own = Resolver.of(member)
    for module, word, condition in conditions_of(member):
        resolver = own.within(module)
        parts = [condition]
        if word == "when" and isinstance(condition, dict):
            parts = [{key: wanted} for key, wanted in condition.items()]
        for part in parts:
            if all(
                name in module.params or name in resolver.fixed for name in _names(part, module)
            ):
                if not all(test.passes(()) for test in tests_of(word, part, resolver)):
                    return not own.failures
    return False


def _names(condition: written.Condition, module: Module) -> list[str]:
    if isinstance(condition, Text):
        return placeholders(condition, module.params)
    texts = (text for wanted in condition.values() for text in written.as_list(wanted))
    return [*condition, *(name for text in texts for name in placeholders(text, module.params))]


def columns_in(condition: written.Condition, module: Module) -> set[str]:
    return set(_names(condition, module)) - module.params.keys()


def tests_of(word: str, condition: written.Condition, resolver: Resolver) -> list[Test]:
    """A row is kept if it passes them all. After a fault there are none."""
    before = len(resolver.failures)
    if isinstance(condition, Text):
        tests = [_truth(word, resolver.pattern(condition, counts=False))]
    else:
        tests = [_match(word, key, wanted, resolver) for key, wanted in condition.items()]
    if len(resolver.failures) > before:
        return []
    try:
        for test in tests:
            if not test.places:
                test.passes(())
    except RowFault as fault:
        resolver.fault(fault.line, str(fault))
        return []
    if word != "unless":
        return tests
    places = {place for test in tests for place in test.places}
    return [Test(places, lambda values: not all(test.passes(values) for test in tests))]


def _truth(word: str, pattern: Pattern) -> Test:
    def passes(values: Values) -> bool:
        text = pattern.fill(values).strip()
        try:
            return bool(text) and parse_flag(text)
        except ValueError:
            raise pattern.fault(
                f"{word}: {quoted(text)} is neither true (1, true, yes, on) nor false (empty, 0, "
                f"false, no, off); to compare a value, write {word}: {{NAME: VALUE}}"
            ) from None

    return Test(pattern.names, passes)


def _match(word: str, key: str, wanted: written.Names, resolver: Resolver) -> Test:
    line, before = getattr(key, "line", 0), len(resolver.failures)
    fixed: list[str] = []
    varying: list[Pattern] = []
    for text in written.as_list(wanted):
        if isinstance(whole := resolver.whole(text), list):
            fixed += whole
        elif (pattern := resolver.pattern(text, counts=False)).names:
            varying.append(pattern)
        else:
            fixed.append(pattern.fill(()))
    if isinstance(items := resolver.scope.params.get(key), list):
        left = None
    else:
        left = resolver.pattern(Text.at(f"{{{key}}}", line), counts=False)
        if not (left.names or left.fixed or len(resolver.failures) > before):
            resolver.fault(line, resolver.scope.missing(key))
    declared = resolver.module.file.params.get(key)
    if left and left.names:
        known = resolver.scope.values_at(next(iter(left.names)))
        known = known and known | {as_flag(text) for text in known}
        warn_of_slips(resolver, line, f"{word}: no row has {key}", fixed, known)
    elif isinstance(declared, written.Param) and key not in resolver.fixed:
        choices = set(map(str, declared.choices))
        if declared.type in ("bool", "boolean"):
            fixed, choices = list(map(as_flag, fixed)), {"true", "false"}
        warn_of_slips(resolver, line, f"{word}: the param {key} has no choice", fixed, choices)
    allowed = set(fixed)
    flags = allowed & {"true", "false"}

    def passes(values: Values) -> bool:
        others = allowed | {pattern.fill(values) for pattern in varying} if varying else allowed
        found = [left.fill(values)] if left else items or ()
        # `paired: true` is also meant for a spreadsheet's TRUE, and for `-p paired=yes`.
        return any(text in others or as_flag(text) in flags for text in found)

    return Test({at for pattern in (left, *varying) if pattern for at in pattern.names}, passes)


def as_flag(text: str) -> str:
    """`true` or `false` for any spelling of them. Other text stays."""
    try:
        return str(parse_flag(text)).lower()
    except ValueError:
        return text


def warn_of_slips(
    resolver: Resolver, line: int, start: str, wanted: list[str], known: Collection[str] | None
) -> None:
    """An empty value cannot be misspelt, so it needs no warning."""
    absent = [value for value in wanted if value and known and value not in known]
    for value in absent[:5]:
        some = sorted(known or ())[:1000]
        hint = (
            nearest(value, some) or f"; there {'is' if len(some) == 1 else 'are'} {listed(some, 6)}"
        )
        resolver.warn(line, f"{start} {quoted(value)}{hint}")
