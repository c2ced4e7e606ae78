"""The learner's end of a weight broadcast: NCCL between GPUs, and gloo between CPUs.

Each server has a process group of its own, so that one can die or join without the others. The other end is in
models/vllm/plugin/rlexp_vllm.py.
"""

import json
import logging
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlexp.core.errors import describe, shorten
from rlexp.core.models import BroadcastLink
from rlexp.core.placement import LOOPBACK

log = logging.getLogger(__name__)

# Seconds for a server to start listening, and for each tensor.
PATIENCE = 120


def stay_on_loopback(host: str) -> None:
    if host == LOOPBACK:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, socket.if_indextoname(1))


def listen(host: str, receivers: int, timeout: float) -> tuple[Any, BroadcastLink]:
    """A store for a group to meet at. On its own, torch's would listen on every address."""
    stay_on_loopback(host)
    server = socket.create_server((host, 0))
    link = BroadcastLink(host, server.getsockname()[1], receivers)
    options: dict[str, Any] = {"master_listen_fd": server.detach(), "wait_for_workers": False}
    return dist.TCPStore(host, link.port, is_master=True, timeout=timedelta(seconds=timeout), **options), link


class Links:
    def __init__(self, host: str, device: torch.device, timeout: float) -> None:
        self._host = host
        self._device = device
        self._timeout = timeout
        self._stores: dict[BroadcastLink, Any] = {}
        self._groups: dict[BroadcastLink, Any] = {}

    def open(self, receivers: int, tensors: Iterable[tuple[str, Tensor]]) -> BroadcastLink:
        """The tensors give only their names, shapes and types, in the order in which they will be sent."""
        store, link = listen(self._host, receivers, PATIENCE)
        listed = [(name, list(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for name, tensor in tensors]
        plan = {"tensors": listed, "timeout": self._timeout}
        store.set("plan", json.dumps(plan | {"device": self._device.type}))
        self._stores[link] = store
        return link

    def send(self, links: list[BroadcastLink], tensors: Iterable[Tensor]) -> None:
        """A link that fails is closed. Its server does not confirm the weights, and is restarted."""
        for link in links:
            with self._closed_on_failure(link):
                self._await_receivers(link)
        for tensor in tensors:  # to the end in any case: under FSDP the other ranks gather each one too
            for link in (link for link in links if link in self._stores):
                with self._closed_on_failure(link):
                    # Without a time limit, NCCL's wait returns at once and a dead peer goes unnoticed.
                    self._group(link).broadcast(tensor.contiguous(), 0).wait(timedelta(seconds=PATIENCE))

    def _await_receivers(self, link: BroadcastLink) -> None:
        """NCCL would wait for one that never comes."""
        store = self._stores[link]
        end = time.monotonic() + PATIENCE
        while store.add("listening", 0) < link.receivers:
            if time.monotonic() > end:
                raise RuntimeError(f"its server did not listen within {PATIENCE} s")
            time.sleep(0.005)
        store.add("listening", -link.receivers)

    @contextmanager
    def _closed_on_failure(self, link: BroadcastLink) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            log.warning("A broadcast of the weights failed: %s", shorten(describe(error)))
            del self._stores[link]
            if group := self._groups.pop(link, None):
                group.abort()  # or NCCL's watchdog would end this process

    def _group(self, link: BroadcastLink) -> Any:
        if link not in self._groups:
            meeting = (self._stores[link], 0, 1 + link.receivers)
            if self._device.type == "cuda":
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = timedelta(seconds=self._timeout)  # its watchdog ends the process
                self._groups[link] = dist.ProcessGroupNCCL(*meeting, options)
            else:
                self._groups[link] = dist.ProcessGroupGloo(*meeting, timedelta(seconds=PATIENCE))
        return self._groups[link]
