"""How users name files, and the normal form that a name takes in a spec."""

import os
from collections.abc import Sequence

from batchyard.core.spec import FileSpec
from batchyard.core.text import checked_path
from batchyard.runtime.protocol import is_url, is_web
from batchyard.storage.paths import normal_url

PathLike = str | os.PathLike[str]


class File:
    """A path with more to say: that it is a group, or that it may be absent.

    >>> File("data/ref.fa", suffixes=["", ".fai"])
    File('data/ref.fa', suffixes=['', '.fai'])
    """

    __slots__ = ("_either", "optional", "path", "suffixes")

    def __init__(
        self, path: PathLike | None, *, suffixes: Sequence[str] = (), optional: bool = False
    ) -> None:
        self._either = False
        self.path = path
        self.suffixes = suffixes
        self.optional = optional

    def __repr__(self) -> str:
        return _call_text("File", self.path, self.suffixes, self.optional)


class Temp:
    """An output that stays in the workdir. With a trailing slash it is a directory.

    >>> Temp("chunks/")
    Temp('chunks/')
    """

    __slots__ = ("name", "optional", "suffixes")

    def __init__(self, name: str, *, suffixes: Sequence[str] = (), optional: bool = False) -> None:
        self.name = name
        self.suffixes = suffixes
        self.optional = optional

    def __repr__(self) -> str:
        return _call_text("Temp", self.name, self.suffixes, self.optional)


def _call_text(kind: str, path: object, suffixes: Sequence[str], optional: bool) -> str:
    extras = (f", suffixes={suffixes!r}" if suffixes else "") + ", optional=True" * optional
    return f"{kind}({path!r}{extras})"


def normal_path(text: str, root: str) -> str:
    """
    >>> [normal_path(p, "/project") for p in ("./a//b/", "/project/a", "../other", "/data/x")]
    ['a/b', 'a', '../other', '/data/x']
    """
    if not text.isascii() or "\0" in text:
        checked_path(text)
    if text[0] not in "/.~" and "/." not in text and "//" not in text:
        return text.rstrip("/")
    if is_url(text):
        if not text.startswith("file:///"):
            return normal_url(text)
        text = text.removeprefix("file://")
    text = os.path.expanduser(text)
    where = os.path.join(root, text)
    if "/../" in where + "/":
        # `link/..` is the parent of where the link leads.
        above, _, rest = (where + "/").rpartition("/../")
        where = os.path.join(os.path.realpath(above + "/.."), rest)
    where = "/" + os.path.normpath(where).lstrip("/")
    if os.path.isabs(text) and not (where + "/").startswith(root.rstrip("/") + "/"):
        return where
    return os.path.relpath(where, root)


def base_name(path: str) -> str:
    if is_web(path):
        from batchyard.runtime.transfer.downloads import folder_and_name

        return folder_and_name(path)[1]
    return path.rpartition("/")[2]


class Url(str):
    """What `files()` gives for a file in a bucket: its URL, with the parts that a `Path` has.

    >>> url = Url("s3://bucket/parts/a.txt")
    >>> url.name, url.stem, url.suffix
    ('a.txt', 'a', '.txt')
    """

    __slots__ = ()

    @property
    def name(self) -> str:
        return self.rstrip("/").rpartition("/")[2]

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]


def file_spec(
    path: object, root: str, suffixes: Sequence[str] = (), optional: bool = False
) -> FileSpec:
    """Raises ValueError with a cause that follows the variable's name."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if text is None or text == "":
        if optional:
            return FileSpec("", optional=True)
        raise ValueError("the path is empty; if it may be, write File(path, optional=True)")
    if not isinstance(text, str):
        raise ValueError(f"{text!r} is not a path; other values go in params")
    is_directory = text[-1] == "/"
    if suffixes:
        if not isinstance(suffixes, list | tuple) or not all(
            isinstance(s, str) and "/" not in s for s in suffixes
        ):
            raise ValueError(f'suffixes must be a list such as ["", ".bai"], not {suffixes!r}')
        if is_directory:
            raise ValueError("a directory cannot have suffixes")
    members = tuple(map(checked_path, dict.fromkeys(suffixes)))
    return FileSpec(normal_path(text, root), is_directory, bool(optional), members)
