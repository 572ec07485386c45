"""The back ends, by name. Another package adds one in the `batchyard.backends` entry points."""

from importlib import import_module

from batchyard.core.errors import InvalidInput, nearest

from .base import Backend

_BUILT_IN = {
    "aws-batch": "batchyard.backends.aws_batch.backend:AwsBatchBackend",
    "kubernetes": "batchyard.backends.kubernetes.backend:KubernetesBackend",
    "local": "batchyard.backends.local.backend:LocalBackend",
    "google-batch": "batchyard.backends.google_batch.backend:GoogleBackend",
    "slurm": "batchyard.backends.slurm.backend:SlurmBackend",
}


def _plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group="batchyard.backends")}


def backend_names() -> list[str]:
    return sorted(_BUILT_IN | _plugins())


def is_backend(name: str) -> bool:
    return name in _BUILT_IN or name in _plugins()


def backend_class(name: str) -> type[Backend]:
    place = _BUILT_IN.get(name) or _plugins().get(name)
    if place is None:
        raise InvalidInput(f'there is no back end "{name}"{nearest(name, backend_names())}')
    module, _, attribute = place.partition(":")
    found: type[Backend] = getattr(import_module(module), attribute)
    return found
