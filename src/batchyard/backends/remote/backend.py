"""A `Backend` that never blocks, made of a `Provider` that does."""

from collections.abc import Collection
from functools import partial
from typing import Any, ClassVar

from batchyard.backends.base import Context
from batchyard.core.units import parse_duration

from .arrays.backend import ArrayBackend
from .call_log import log_calls
from .calls import Callers
from .fallback import FallbackBackend
from .layer import Layer, Wrapper
from .pools.backend import PoolBackend
from .pools.sweeper import PoolSweeper
from .provider import Provider
from .shipping.backend import ShippingBackend


class RemoteBackend(Wrapper):
    """A back end for a provider is this class with `Settings` and `Provider` set.

    It is a stack of back ends, each of which wraps the next. An attempt passes them in this order:

        FallbackBackend   changes the machine or the image of a job that its first choice failed
        ShippingBackend   uploads the attempt's files
        PoolBackend       with workers: queues the attempt, and submits workers in its place
        ShippingBackend   with workers: uploads the workers' own files
        ArrayBackend      gathers like attempts into arrays, and calls the provider
    """

    Provider: ClassVar[type[Provider]]

    def __init__(self, settings: Any, context: Context) -> None:
        provider = self.Provider(settings, context)
        log_calls(provider, provider.title, "learn_limits", "submit", "find", "poll", "cancel")
        callers = Callers(context, parse_duration(settings.poll_interval))
        stack: Layer = ArrayBackend(provider, callers)
        if settings.workers:
            stack = PoolBackend(ShippingBackend(stack), self.abilities.images)
        else:
            stack = PoolSweeper(stack)
        super().__init__(FallbackBackend(ShippingBackend(stack)))
        self._is_verified = False

    def warm_up(self) -> None:
        if not self._is_verified:
            self.provider.verify()
            self._is_verified = True

    def close(self, open_keys: Collection[str] | None) -> None:
        self.inner.close(open_keys)
        self.provider.shipper.close(erase=not self.context.durable)

    def check(self) -> list[tuple[bool, str]]:
        from .probe import probe

        found = self.provider.check()
        if all(ok for ok, _ in found):
            make = partial(type(self), self.settings)
            found += probe(
                make, self.context, self.provider.probe_patience, self.provider.probe_images()
            )
        return found
