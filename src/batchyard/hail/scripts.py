"""Writes the script of a bash job: lines that lay out its inputs, and then its commands."""

import os
import re
import shlex
from itertools import pairwise

from .job import BashJob
from .placing import STAMP, Placing
from .quoting import HOLE, filled
from .resource import Resource

OUTPUT = "hb_out"
STATUS = ".status"
"""Holds the exit code of a job with `always_copy_output`, which ends with 0 to be published."""
REPORT_STATUS = """\
read -r code < "$status"
[ "$code" = 0 ] || echo "job \\"$job\\" failed; see its logs" >&2
exit "$code"
"""
_FOLDERS_PER_LINE = 500
_MINDS_LINKS = re.compile(
    r"""(?x) (?<![\w.-]) (?<!\|\ ) (?<!\|)
    (?: tar | zip | rsync | find | stat | du | cp\ +-\w*[rRa]\w*
      | (?:gzip | gunzip | bzip2 | bunzip2 | xz | unxz | zstd) (?!\ +-\w*c)
    ) \s"""
)
_REMOVES = re.compile(r"(?<![\w.-])(?:rm|mv|rmdir|unlink)\s")

# Hail's paths lie in /tmp, so its pipelines get away with `f=PATH; cat $f`. Where the project's
# own path would not survive that, they reach it through a link with a plain name.
_PLAIN_ROOT = f"""\
hb_root=${{BATCH_TMPDIR%/.batchyard/*}} hb_links=/tmp/batchyard-links-$(id -u)
hb_link=$hb_links/$(printf %s "$hb_root" | cksum | tr ' ' -)
if mkdir -p -m 700 "$hb_links" 2>/dev/null && [ -O "$hb_links" ] && [ ! -L "$hb_links" ]; then
    ln -sn "$hb_root" "$hb_link" 2>/dev/null || :
    if [ "$hb_link" -ef "$hb_root" ]; then
        BATCH_TMPDIR=$hb_link${{BATCH_TMPDIR#"$hb_root"}}
        case ${OUTPUT} in "$hb_root"/*) {OUTPUT}=$hb_link${{{OUTPUT}#"$hb_root"}} ;; esac
    fi
fi"""


def input_variable(number: int) -> str:
    return f"hb_in{number + 1}"


def _needs_copies(job: BashJob) -> bool:
    """Whether the script would tell a link from its file, or write through one."""
    if any(not isinstance(part, Resource) and _MINDS_LINKS.search(part) for part in job._parts):
        return True
    return any(
        isinstance(part, Resource) and part._job is not job and re.search(r">\s*[\"']?\Z", before)
        for before, part in pairwise(job._parts)
        if isinstance(before, str)
    )


def _is_plain(path: str) -> bool:
    return shlex.quote(path) == path


def _scratch(path: str) -> str:
    return f'"$BATCH_TMPDIR"/{shlex.quote(path)}'


def _laying_out(job: BashJob, placing: Placing) -> list[str]:
    folders = list(dict.fromkeys(placed.path.rpartition("/")[0] for placed in placing.files))
    lines = [
        "mkdir -p " + " ".join(map(_scratch, folders[first : first + _FOLDERS_PER_LINE]))
        for first in range(0, len(folders), _FOLDERS_PER_LINE)
    ]
    copies = placing.files and _needs_copies(job)
    removes = any(not isinstance(part, Resource) and _REMOVES.search(part) for part in job._parts)
    for number, placed in enumerate(placing.files):
        source, path = f'"${input_variable(number)}"', _scratch(placed.path)
        copy, link = f"cp -RLp {source} {path}", f"ln -s {source} {path}"
        line = copy if copies else link
        if removes and not copies:
            # Removing a link is harmless, but what lies behind a directory's is the original.
            line = f"if [ -d {source} ]; then {copy}; else {link}; fi"
        lines.append(f"[ -z {source} ] || {line}" if placed.is_optional else line)
    return lines + [
        f"ln -s {_scratch(path)} {_scratch(alias)}" for alias, path in placing.aliases.items()
    ]


def script_of(job: BashJob, placing: Placing) -> str:
    """It takes `placing.files` as `input_variable`s, and its own folder as `OUTPUT`."""
    lines = [
        f'set -e; export {OUTPUT} BATCH_TMPDIR="$BATCHYARD_SCRATCH"',
        f'echo "$BATCHYARD_ATTEMPT" > "${OUTPUT}/{STAMP}"',
        *[_PLAIN_ROOT] * (not _is_plain(os.getcwd())),
        *_laying_out(job, placing),
    ]
    awkward: dict[str, str] = {}
    paths = []
    for part in job._parts:
        if isinstance(part, Resource):
            is_own = part._job is job
            base, rest = (OUTPUT, part._name) if is_own else ("BATCH_TMPDIR", placing.path_of(part))
            if not _is_plain(rest):
                rest = f"${{{awkward.setdefault(rest, f'hb_name{len(awkward) + 1}')}}}"
            paths.append(f"${{{base}}}/{rest}")
    lines += [f"export {variable}={shlex.quote(text)}" for text, variable in awkward.items()]
    commands = "".join(HOLE if isinstance(part, Resource) else part for part in job._parts)
    if job._dirname in commands:
        lines.append(f'ln -s "${OUTPUT}" {_scratch(job._dirname)}')
    body = filled(commands, paths)
    if job._copies_always:
        body = f'set +e; (set -e\n{body}\n)\necho $? > "${OUTPUT}/{STATUS}"'
    return "\n".join([*lines, body])
