"""Joins a function and its arguments into a call, with the code that only they together reach.

That is the code behind other jobs' results, and the code that a dotted name among the arguments
names. What it adds to a fingerprint has parts of its own, so a job's default name stays.
"""

import pickle
from collections.abc import Callable, Iterable

from batchyard.core.call import DOCSTRINGS, Call, Function, Need, Roots
from batchyard.runtime.pickles.loading import LINKED
from batchyard.snapshot.arguments import Arguments
from batchyard.snapshot.code_blobs import CodeBlob, Packer
from batchyard.snapshot.source.bytecode import digest_of

_Behind = tuple[CodeBlob | None, CodeBlob | None]
"""What a result needs if it refers to the user's classes, and if it refers to any code."""


def _digest(*fields: object) -> str:
    return digest_of(ascii(fields).encode())


class Linker:
    """Makes the calls of one packer. `roots_of` gives the `roots` of an earlier job's call."""

    def __init__(self, packer: Packer, roots_of: Callable[[int], Roots]) -> None:
        self._packer = packer
        self._roots_of = roots_of
        self._unions: dict[frozenset[Roots], Roots] = {}

    def call(
        self,
        function: Function,
        code: CodeBlob,
        arguments: Arguments,
        repeats: list[tuple[int, int]],
    ) -> Call:
        """`code` is the function's code blob, and `repeats` tells which mutable objects are one."""
        named = self._packer.library.modules.named_by(arguments.texts, whole=True)
        if code.stands_alone and not (named or repeats or arguments.has_links):
            data, digest, parts, paths = (
                arguments.data,
                arguments.digest,
                arguments.parts,
                arguments.paths,
            )
            return Call(function, data, digest, parts=parts, roots=code.roots, paths=tuple(paths))
        code_blobs = [code, *arguments.code_blobs]
        any_module = any(code_blob.traits.any_module for code_blob in code_blobs)
        extra = dict(code.libraries)
        if by_name := self._pack(named, any_module):
            code_blobs.append(by_name)
            extra["code that an argument names"] = by_name.digest
        large = [each for code_blob in code_blobs for each in code_blob.large]
        self._packer.recheck(large)
        # A large value's code blob has no settings, which may change while the value does not.
        if for_large := self._pack(self._union(each.code_blob.roots for each in large), False):
            code_blobs.append(for_large)
        reads_docs = any(code_blob.traits.reads_docs for code_blob in code_blobs)
        if reads_docs:
            extra[DOCSTRINGS] = _digest([code_blob.docs for code_blob in code_blobs])
        sharing = [code_blob.repeats for code_blob in code_blobs] + [repeats]
        if any(sharing) and any(code_blob.traits.mutates for code_blob in code_blobs):
            extra["which values are one object"] = _digest(sharing)

        earlier = [self._roots_of(need.job) for need in arguments.needs]
        behind = {roots: self._behind(roots, any_module) for roots in set(earlier)}
        digests = {roots: _digests(found, reads_docs) for roots, found in behind.items()}
        needs = tuple(
            Need(need.job, need.listed, digests[roots], need.keys)
            for need, roots in zip(arguments.needs, earlier, strict=True)
        )
        data = arguments.data
        if len(code_blobs) > 1 or arguments.has_links:
            keys = {r: tuple(p and p.blob.key for p in found) for r, found in behind.items() if r}
            linked = tuple(code_blob.blob.key for code_blob in code_blobs[1:])
            data = LINKED + pickle.dumps((linked, data, [keys.get(r) for r in earlier]), 5)
        stored = [*code_blobs[1:], *(p for found in behind.values() for p in found if p)]
        return Call(
            function,
            data,
            arguments.digest,
            needs,
            tuple({b.key: b for p in stored for b in (p.blob, *p.shared)}.values()),
            arguments.unstable or (by_name.unstable if by_name else None),
            arguments.parts,
            extra or None,
            self._union([*(code_blob.roots for code_blob in code_blobs), *behind]),
            arguments.files,
            tuple(arguments.paths),
        )

    def _pack(self, roots: Roots, any_module: bool) -> CodeBlob | None:
        if any_module:
            roots = frozenset((module, ()) for module, _ in roots)
        return self._packer.pack_roots(roots) if roots else None

    def _behind(self, roots: Roots, any_module: bool) -> _Behind:
        everything = self._pack(roots, any_module)
        if everything is None or everything.traits.any_module or any_module:
            return everything, everything
        return self._pack(everything.classes, False), everything

    def _union(self, all_roots: Iterable[Roots]) -> Roots:
        """One object for equal unions, as each of a million calls keeps its own."""
        key = frozenset(all_roots)
        if key not in self._unions:
            self._unions[key] = frozenset().union(*key)
        return self._unions[key]


def _digests(behind: _Behind, reads_docs: bool) -> tuple[str, ...]:
    if not any(behind):
        return ()
    return tuple(
        _digest(p.digest, (reads_docs or p.traits.reads_docs) and p.docs) if p else ""
        for p in behind
    )
