"""Becomes `batchyard/__init__.py` in an image, which gets only the runtime.

A module of the user's that imports our names must still load there, for its functions' sake.
"""


def __getattr__(name: str) -> type:
    if not (name[0].isupper() or name in ("read_sheet", "without_traceback")):
        raise AttributeError(name)

    def refuse(*arguments: object, **options: object) -> None:
        raise RuntimeError(
            f"batchyard.{name} cannot be used in a job's image; if a module does so as it is "
            "imported, move that into a function"
        )

    # Kept, so that a pickle and an import give the same class.
    found = globals()[name] = type(name, (Exception,), {"__init__": refuse})
    return found
