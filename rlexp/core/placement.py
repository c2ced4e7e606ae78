"""Where the parts of a run live: in this process, in others on this machine, or on other nodes."""

import ipaddress
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from rlexp.core.errors import Fatal

LOOPBACK = "127.0.0.1"


class Lost(Fatal):
    """A worker's process has ended, and what it held is gone."""


@dataclass(frozen=True)
class Place:
    node: str = ""
    # The address at which the run's other processes reach it.
    host: str = LOOPBACK
    # As CUDA_VISIBLE_DEVICES names them.
    gpus: tuple[str, ...] = ()


class Worker(Protocol):
    """An object in another process. Arguments and results are pickled."""

    name: str
    place: Place

    async def start(self, factory: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Builds the object there. After `Lost` or `kill`, it does so in a new process."""

    async def call(self, method: str, *args: Any) -> Any:
        """Calls an async method. The caller owns the deadline."""

    async def kill(self) -> None: ...


class Cluster(Protocol):
    """A runtime that is open. Closing it ends its workers."""

    @property
    def gpus(self) -> int: ...

    @property
    def nodes(self) -> int: ...

    def here(self, gpus: int) -> Place | None:
        """Claims GPUs for this very process. None if the runtime would rather place the work itself."""

    def worker(self, name: str, *, gpus: int = 0, beside: Place | None = None, share: int = 1) -> Worker:
        """It gets GPUs of its own, or those of `beside`, and one in `share` of its node's cores."""


def devices(first: int, count: int) -> str:
    return "the CPU" if not count else f"GPU {first}" if count == 1 else f"GPUs {first}-{first + count - 1}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
