"""Prepares attempts that read or write URLs. A batch that has none never imports this."""

from typing import TYPE_CHECKING

from batchyard.core.spec import JobSpec, files_of
from batchyard.core.units import parse_duration
from batchyard.journal.layout import Layout
from batchyard.runtime import protocol
from batchyard.runtime.base import files
from batchyard.runtime.filesystems.base import split
from batchyard.runtime.protocol import is_url, scheme_of

from ..plan.buckets import Buckets
from ..plan.destinations import Destination
from ..state import Check

if TYPE_CHECKING:
    from batchyard.runtime.protocol.records import Attempt, Outcome, Staging


def copy_outcome(layout: Layout, spec: JobSpec, check: Check, key: str) -> "Outcome | None":
    """The outcome of a `save` within one service, which needs no process: publishing copies."""
    if not spec.inputs[0].items[0].path:
        return None
    paths = [path for _, _, path in files_of(spec.inputs)]
    urls = list(map(layout.absolute, paths))
    scheme = scheme_of(spec.outputs[0].items[0].path)
    seen = [check.seen.get(path) for path in paths]
    if not scheme or scheme_of(urls[0]) != scheme or not all(seen):
        return None
    found = [(url, each) for url, each in zip(urls, seen, strict=True) if each]
    is_directory = found[0][1][1].startswith(files.DIRECTORY)
    if is_directory != spec.outputs[0].items[0].directory:
        return None
    outcome = protocol.outcome(key)
    outcome["outputs"] = [(url, digest) for url, (_, digest) in found]
    outcome["stamps"] = {url: stamp for url, (stamp, _) in found}
    return outcome


def add_staging(
    attempt: "Attempt", spec: JobSpec, destination: Destination, layout: Layout, buckets: Buckets
) -> None:
    """Add to an attempt what it must stage in and out, if anything."""
    workdir = destination.bucket_prefix(spec.options)
    urls = [read[0] for read in attempt.get("reads", ()) if is_url(read[0])]
    if not urls and not workdir:
        return
    staging: Staging = {"libraries": buckets.libraries, "cache": layout.downloads}
    if workdir:
        urls.append(workdir)
        staging["logs"] = private = layout.in_workdir(attempt["folder"], workdir)
        uploads = [
            f"{private}/outputs/{relative}" if is_url(layout.in_workdir(path, workdir)) else None
            for (_, _, path), (relative, _, _) in zip(
                files_of(spec.outputs), attempt.get("makes", ()), strict=True
            )
        ]
        if any(uploads):
            staging["outputs"] = uploads
        if "checkpoint" in attempt:
            attempt["checkpoint"] = layout.in_workdir(attempt["checkpoint"], workdir)
            settings = destination.settings_for(spec.options)
            if interval := getattr(settings, "checkpoint_interval", None):
                staging["interval"] = parse_duration(interval)
    roots = {split(url)[0] for url in urls}
    if needed := {
        # The driver has reached a cluster, so a job that cannot is to wait for it.
        name: dict(settings, was_reached=True) if scheme_of(name) == "ssh" else dict(settings)
        for name, settings in buckets.filesystems.settings.items()
        if name in roots or name.endswith("://")
    }:
        staging["buckets"] = needed
    attempt["staging"] = staging
