"""What `clean` needs of the targets that a batch has used."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from batchyard.backends.base import Backend, Context
from batchyard.core.errors import InvalidInput
from batchyard.core.targets import Target
from batchyard.driver.destinations import Destination
from batchyard.journal.layout import Layout
from batchyard.readers.buckets import read_buckets, with_defaults
from batchyard.runtime.loop import Loop
from batchyard.runtime.stores import Stores
from batchyard.runtime.transfers import Transfers


def _backends(layout: Layout, targets: Sequence[Target], read_only: bool) -> Iterator[Backend]:
    """One that can no longer be made, as its package is gone, is passed over."""
    with contextlib.closing(Loop()) as loop:
        context = Context(layout, loop, read_only=read_only)
        for target in targets:
            with contextlib.suppress(InvalidInput):
                yield Destination(target.name, target, context).backend


def transfers_for(layout: Layout, prefix: str, targets: Sequence[Target]) -> Transfers:
    """With the profile or the credentials of the target whose workdir that is."""
    workdir = prefix.rpartition("/")[0]
    own = [t for t in targets if str(t.settings.get("workdir")).rstrip("/") == workdir]
    settings = read_buckets(layout.root, os.environ)
    for backend in _backends(layout, own[:1] or targets, read_only=True):
        settings = with_defaults(settings, backend.bucket_settings())
    return Transfers(Stores(settings))
