"""Publishes outputs that are in a bucket or go to one. A batch without URLs never imports this."""

from collections.abc import Callable
from functools import partial

from batchyard.core.spec import COPY, JobSpec, files_of
from batchyard.journal.layout import Layout
from batchyard.runtime.protocol import is_url
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage.contents import Contents
from batchyard.storage.publishing import NotWhole, Publisher
from batchyard.storage.remote_publishing import Delivery, RemotePublisher

from ..plan.buckets import Buckets
from ..state import LiveAttempt


def publishing_tasks(
    spec: JobSpec,
    live: LiveAttempt,
    layout: Layout,
    contents: Contents,
    buckets: Buckets,
    publisher: Publisher,
    tell: Callable[[str], None],
) -> tuple[Callable[[], None], Callable[[], object]] | None:
    """Two blocking tasks, or None if no URL is involved. Notes where the job's Temps will be.

    The first publishes. The second deletes the private copies, and must wait for a commit.
    """
    workdir, outcome = live.destination.bucket_prefix(spec.options), live.outcome
    assert outcome
    deliveries = [
        Delivery(path, layout.in_workdir(path, workdir) + "/" * file.directory, made, file.stem)
        for (_, file, path), made in zip(
            files_of(spec.outputs), outcome.get("outputs", ()), strict=True
        )
    ]
    if temps := [d.path for d in deliveries if d.path.startswith(layout.temp(spec.name))]:
        for path in temps:
            contents.forget(path)
        folder = layout.in_workdir(layout.temp(spec.name), workdir)
        layout.place_temps(spec.name, folder if workdir else "")
    remote = [d for d in deliveries if is_url(d.destination) or (d.made and is_url(d.source))]
    spent = [d.source for d in remote if d.made]
    if spec.script is COPY:
        ours = f"{workdir}/attempts/" if workdir else "/"
        spent = [source for source in spent if source.startswith(("/", ours))]
    if workdir and spec.options.checkpoint:
        spent.append(layout.in_workdir(layout.checkpoints(spec.name), workdir) + "/")
    if not remote and not spent:
        return None
    transfers, stamps = Transfers(buckets.filesystems, layout.workdir), outcome.get("stamps", {})
    buckets.active.add(transfers)

    def publish() -> None:
        try:
            publishing = RemotePublisher(buckets.remote, transfers, publisher, tell)
            publishing.publish(deliveries, stamps, verify=live.inherited)
        except NotWhole:
            for _, _, path in files_of(spec.inputs):
                contents.forget(path)  # It may be the source of a `save` that changed.
            raise
        finally:
            buckets.active.discard(transfers)

    return publish, partial(transfers.flow.each, transfers.remove, spent)
