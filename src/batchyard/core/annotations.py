"""Reads annotations. From Python 3.14 they are lazy, and may name what was never imported."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inspect import Signature


def annotations_of(thing: Any) -> Any:
    """The annotations of `thing`. If one is undefined, all become text, so that it pickles."""
    try:
        return thing.__annotations__
    except NameError:
        library = __import__("annotationlib")
        thing.__annotations__ = library.get_annotations(thing, format=library.Format.STRING)
        return thing.__annotations__


def signature_of(function: Any, follow_wrapped: bool = True) -> "Signature":
    import inspect

    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)
