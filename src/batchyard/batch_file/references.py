"""Checks the `from` and `all` of an entry that waits for a sheet, as far as the files allow."""

from collections.abc import Mapping

from batchyard.batch_file.entry.links import Made, needs_by
from batchyard.batch_file.entry.variables import check_kind, require_directory
from batchyard.batch_file.names.module import Member
from batchyard.batch_file.names.resolver import Resolver
from batchyard.batch_file.order import Order
from batchyard.readers import batch_file as written
from batchyard.readers.batch_file import as_list


def check_references(member: Member, order: Order, made: Mapping[str, Made]) -> None:
    """`made` has the entries whose variables are known."""
    if member.name in order.dangling:
        return
    entry, own = member.entry, Resolver.of(member)
    for values, wants_file in ((entry.inputs, True), (entry.params, False)):
        items = (item for value in values.values() for item in member.module.given(value).items)
        for module, item in items:
            if not isinstance(item, written.From | written.All):
                continue
            resolver, word = own.within(module), "from" if type(item) is written.From else "all"
            for reference in map(module.reference, as_list(item.source)):
                other, known = module.members[reference.job], made.get(reference.job)
                check_kind(reference, resolver, wants_file=wants_file)
                with resolver.checking(reference.line):
                    _check_by(item.by, known)
                if item.by is None and member.each and other.each and not (known and known.is_off):
                    if not order.may_share_a_source(member.name, other.name):
                        resolver.fault(reference.line, needs_by(word, other.name))
    for source in member.each:
        split = getattr(source, "files", None) or getattr(source, "sheet", None)
        if isinstance(split, written.FilesFrom | written.SheetFrom):
            reference = member.module.reference(split.source)
            with own.checking(reference.line):
                if isinstance(split, written.FilesFrom):
                    require_directory(reference)
                if member.module.members[reference.job].each:
                    _check_by(split.by, made.get(reference.job))


def _check_by(by: written.Columns, producer: Made | None) -> None:
    if by is not None and producer and not producer.is_off:
        for name in by if isinstance(by, Mapping) else as_list(by):
            producer.place_of(name)
