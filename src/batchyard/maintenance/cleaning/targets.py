"""What `clean` needs of the targets that a batch has used."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from batchyard.backends.base import Backend, Context
from batchyard.core.errors import InvalidInput
from batchyard.core.targets import Target
from batchyard.driver.plan.destinations import Destination
from batchyard.journal.layout import Layout
from batchyard.readers.buckets import read_buckets, with_defaults
from batchyard.runtime.base.loop import Loop
from batchyard.runtime.filesystems import FileSystems
from batchyard.runtime.transfer.transfers import Transfers


def _backends(layout: Layout, targets: Sequence[Target], **context: Any) -> Iterator[Backend]:
    """The targets' back ends, without those whose package is no longer installed."""
    with contextlib.closing(Loop()) as loop:
        for target in targets:
            with contextlib.suppress(InvalidInput):
                yield Destination(target.name, target, Context(layout, loop, **context)).backend


def sweep(layout: Layout, targets: Sequence[Target], open_keys: Collection[str]) -> list[str]:
    """Have back ends remove their records and queues, as after a run. Returns their complaints."""
    told: list[str] = []
    for backend in _backends(layout, targets, tell=told.append):
        backend.close(open_keys)
    return list(dict.fromkeys(told))


def transfers_for(layout: Layout, prefix: str, targets: Sequence[Target]) -> Transfers:
    """Transfers with the profile or the credentials of the target whose workdir holds `prefix`."""
    workdir = prefix.rpartition("/")[0]
    backends = list(_backends(layout, targets, read_only=True))
    own = [each for each in backends if each.workdir_url(each.settings).rstrip("/") == workdir]
    settings = read_buckets(layout.root, os.environ)
    for backend in own[:1] or backends:
        settings = with_defaults(settings, backend.bucket_settings())
    return Transfers(FileSystems(settings))
