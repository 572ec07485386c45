"""What the driver's readers of arrays' and pools' records have in common."""

from typing import Any

from msgspec import json

from batchyard.core.errors import InvalidInput
from batchyard.runtime import protocol
from batchyard.runtime.base.workdir import Workdir

from .provider import Provider


class Records:
    """The records in a provider's workdir. Calls block."""

    def __init__(self, provider: Provider) -> None:
        self._provider, self._shipper = provider, provider.shipper

    @property
    def _workdir(self) -> Workdir:
        return self._provider.workdir

    def _parse(self, name: str) -> Any:
        """A record, or None if it is absent or torn by a power loss. Silence is never success."""
        try:
            data = self._workdir.read(name) or b""
            return protocol.parsed(data, f"{self._workdir.location}/{name}", json.decode)
        except protocol.NewerFormat as error:
            raise InvalidInput(str(error)) from None
        except ValueError:
            return None
