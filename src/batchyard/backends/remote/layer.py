"""The base classes of the back ends that `RemoteBackend` stacks on a provider."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from batchyard.backends.base import Backend, Request, Submission
from batchyard.backends.logs import Printed
from batchyard.core.options import Options
from batchyard.core.pool import Capacity
from batchyard.runtime.protocol.records import Outcome, Start, Wait

from .calls import Callers
from .provider import Provider


class Layer(Backend):
    """A back end in the stack. All layers share one provider, and change state only on the loop."""

    def __init__(self, provider: Provider, callers: Callers) -> None:
        super().__init__(provider.settings, provider.context)
        self.provider, self.callers = provider, callers

    def bucket_settings(self) -> Mapping[str, Mapping[str, Any]]:
        return self.provider.bucket_settings()

    def workdir_url(self, settings: Any) -> str:
        return self.provider.shipper.url

    def shared_disk(self, options: Options, settings: Any) -> tuple[int, int] | None:
        return self.provider.shared_disk(options, settings)

    @abstractmethod
    def abandon(self, keys: Collection[str]) -> None:
        """While closing: cancel the whole arrays of these attempts, and do not await their end."""


class Wrapper(Layer):
    """A layer that passes every call to the one below. A subclass overrides what it changes."""

    def __init__(self, inner: Layer) -> None:
        super().__init__(inner.provider, inner.callers)
        self.inner = inner

    def capacity(self, needs_gpus: bool) -> Capacity:
        return self.inner.capacity(needs_gpus)

    def refusal(self, options: Options, settings: Any) -> str | None:
        return self.inner.refusal(options, settings)

    def requests(self, submissions: Sequence[Submission]) -> list[Request]:
        return self.inner.requests(submissions)

    def submit(self, submissions: Sequence[Submission]) -> None:
        self.inner.submit(submissions)

    def poll(self) -> Sequence[Start | Wait | Outcome]:
        return self.inner.poll()

    def cancel(self, keys: Collection[str], force: bool = False) -> None:
        self.inner.cancel(keys, force)

    def find(self, keys: Collection[str]) -> None:
        self.inner.find(keys)

    def withdraw(self, keys: Collection[str]) -> None:
        self.inner.withdraw(keys)

    def abandon(self, keys: Collection[str]) -> None:
        self.inner.abandon(keys)

    def close(self, open_keys: Collection[str] | None) -> None:
        self.inner.close(open_keys)

    def read_log(self, key: str, position: Any) -> Printed:
        return self.inner.read_log(key, position)
