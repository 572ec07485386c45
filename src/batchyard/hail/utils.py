"""Trees of jobs that merge many files into one, in order."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from .batch import Batch
from .exceptions import refusal
from .job import BashJob
from .resource import ResourceFile, ResourceGroup

_Item = TypeVar("_Item")
_PLINK = ("bed", "bim", "fam")


def _merged(
    batch: Batch,
    name: str,
    items: Sequence[_Item],
    image: str | None,
    width: int,
    merge: Callable[[BashJob, Sequence[_Item]], _Item],
) -> _Item:
    if not isinstance(width, int) or width < 2:
        raise refusal(f"branching_factor must be a whole number from 2, not {width!r}")
    level = 0
    while len(items) > 1 or not level:
        merged = []
        for number, first in enumerate(range(0, len(items), width)):
            job = batch.new_job(f"{name}-{level}-{number}")
            merged.append(merge(job.image(image) if image else job, items[first : first + width]))
        items, level = merged, level + 1
    return items[0]


def _listed(items: Any, kind: type[_Item], function: str) -> list[_Item]:
    listed = list(items) if isinstance(items, list | tuple) else []
    if not listed or not all(isinstance(item, kind) for item in listed):
        raise refusal(f"{function} takes a list of one or more of {kind.__name__}")
    return listed


def concatenate(
    b: Batch, files: Sequence[ResourceFile], image: str | None = None, branching_factor: int = 100
) -> ResourceFile:
    """One file with the contents of `files`. A job takes at most `branching_factor` of them.

    >>> b.write_output(concatenate(b, [job.ofile for job in jobs]), "all.txt")  # doctest: +SKIP
    """

    def merge(job: BashJob, some: Sequence[ResourceFile]) -> ResourceFile:
        merged: ResourceFile = job.ofile
        job.command(f"cat {' '.join(some)} > {merged}")
        return merged

    listed = _listed(files, ResourceFile, "concatenate")
    return _merged(b, "concatenate", listed, image, branching_factor, merge)


def plink_merge(
    b: Batch, bfiles: Sequence[ResourceGroup], image: str | None = None, branching_factor: int = 100
) -> ResourceGroup:
    """One group of `bed`, `bim` and `fam` from many. The jobs need `plink` 1.9.

    >>> b.write_output(plink_merge(b, groups), "cohort")  # doctest: +SKIP
    """

    def merge(job: BashJob, some: Sequence[ResourceGroup]) -> ResourceGroup:
        job.declare_resource_group(ofile={key: f"{{root}}.{key}" for key in _PLINK})
        # PLINK's list of filesets cannot quote a path, and its members may have any names.
        for number, group in enumerate(some):
            job.command("; ".join(f"ln -s {group[key]} {number}.{key}" for key in _PLINK))
        if len(some) > 1:
            job.command(f"printf '%s\\n' {' '.join(map(str, range(1, len(some))))} > others")
        action = "--merge-list others" if len(some) > 1 else "--make-bed"
        merged: ResourceGroup = job.ofile
        job.command(f"plink --bfile 0 {action} --out {merged}")
        return merged

    groups = _listed(bfiles, ResourceGroup, "plink_merge")
    if missing := [key for group in groups for key in _PLINK if key not in group._members]:
        raise refusal(f'plink_merge needs bed, bim and fam in each group; one lacks "{missing[0]}"')
    return _merged(b, "plink-merge", groups, image, branching_factor, merge)


def build_python_image(*args: object, **kwargs: object) -> NoReturn:
    """Refused.

    >>> batch.new_python_job().image("python:3.12")  # doctest: +SKIP
    """
    raise refusal(
        "build_python_image is not provided; any image with your version of Python will do, "
        "as it needs no dill"
    )
