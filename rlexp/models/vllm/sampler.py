"""The sampler over one or more vLLM servers. It routes requests, changes weights, and replaces what dies."""

import asyncio
import logging
import resource
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace

from rlexp.core.errors import Fatal, Fault, describe
from rlexp.core.models import Completion, Request, Weights
from rlexp.core.seeds import derive_seed
from rlexp.core.waiting import cancel, deadline, gather
from rlexp.models.settings import Site
from rlexp.models.vllm.client import POLL_SECONDS, Client, Down
from rlexp.models.vllm.servers import VllmServer, servers_of
from rlexp.models.vllm.settings import VllmOptions
from rlexp.models.vllm.sync import Sync, on_each

log = logging.getLogger(__name__)

CLOSE_SECONDS = 10


class VllmSampler:
    context: int | None = None

    def __init__(self, settings: VllmOptions, weights: Weights, site: Site) -> None:
        self._settings = settings
        self._servers = servers_of(settings, weights, site)
        self._clients: dict[VllmServer, Client] = {}  # those that have the current weights
        between_gpus = bool(weights.places[0].gpus) and not settings.colocated
        broadcast = not weights.lora_rank and (
            between_gpus if settings.sync == "auto" else settings.sync == "broadcast"
        )
        parent = settings.sync_dir or (site.folder if settings.base_url else None)
        self._sync = Sync(site.scratch(weights.size, parent), broadcast)
        self._sleeps = settings.colocated and settings.sleep and bool(weights.source)
        self._weights: Weights | None = weights  # None while the learner changes them
        self._weights_lock = asyncio.Lock()
        self._slots = asyncio.Semaphore(settings.max_requests * len(self._servers))
        self._accepting = True
        self._changed = asyncio.Event()
        self._keepers: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None
        self._last_loss = ""
        self._started = False

    @classmethod
    async def open(cls, settings: VllmOptions, weights: Weights, site: Site) -> "VllmSampler":
        with suppress(ValueError, OSError):  # each request is a connection, and the usual limit is 1,024
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        sampler = cls(settings, weights, site)
        sampler._keepers = [asyncio.create_task(sampler._keep(server)) for server in sampler._servers]
        try:
            await sampler._start()
        except BaseException:
            await sampler.close()
            raise
        return sampler

    async def _start(self) -> None:
        """Servers of ours must all start. Of those that others run, one is enough."""
        await self._route(0)
        while not self._settings.base_url and len(self._clients) < len(self._servers):
            await self._next_change()
        self.context = min((client.context for client in self._clients.values() if client.context), default=None)
        self._started = True

    async def sample(self, request: Request) -> Completion:
        ids: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        finish = "abort"
        async with self._slots:
            while finish == "abort":  # new weights came, or its server died: it goes on from where it was
                client = await self._route(request.group)
                version = client.version
                with suppress(Down):
                    more, their_logprobs, finish = await client.complete(_rest(request, ids))
                    ids = ids + more
                    logprobs = logprobs + their_logprobs
                    versions = versions + [version] * len(more)
                if end := request.stop_in(ids):  # vLLM misses a stop text that spans two parts of a reply
                    return Completion(ids=ids[:end], logprobs=logprobs[:end], versions=versions[:end], finish="stop")
                if len(ids) >= request.max_tokens:
                    finish = "length"
        return Completion(
            ids=ids, logprobs=logprobs, versions=versions, finish="stop" if finish == "stop" else "length"
        )

    async def pause(self) -> None:
        async with self._weights_lock:
            self._weights = None
            if self._sleeps:
                await self._drain()
                await on_each(client.sleep() for client in self._clients.values())

    async def resume(self, weights: Weights) -> None:
        async with self._weights_lock:
            await self._sync.stage(weights)
            await self._drain()
            if self._sleeps:
                await on_each(client.wake() for client in self._clients.values())
            await self._sync.load(weights, list(self._clients.values()))
            self._weights = weights
            self._accepting = True
            self._announce()

    async def close(self) -> None:
        self._fail(Fatal("The sampler is closed."))
        with suppress(TimeoutError, Fault):
            async with asyncio.timeout(CLOSE_SECONDS):
                await gather(client.drop_adapter() for client in self._clients.values() if self._settings.base_url)
        await cancel(self._keepers)
        await gather(server.stop() for server in self._servers)
        self._sync.close()

    async def _drain(self) -> None:
        self._accepting = False
        await on_each(client.drain() for client in self._clients.values())

    async def _route(self, group: int) -> Client:
        """A group has a home server, and while that is down another one."""
        started = time.monotonic()
        while True:
            if self._failure:
                raise self._failure
            up = [client for server in self._servers if (client := self._clients.get(server)) and client.up]
            if up and self._accepting:
                home = self._clients.get(self._servers[group % len(self._servers)])
                return home if home and home.up else up[group // len(self._servers) % len(up)]
            if up:
                started = time.monotonic()
            elif self._settings.base_url and time.monotonic() - started > self._settings.start_timeout:
                waited = f"{self._settings.start_timeout:g} s (sampler.start_timeout)"
                self._fail(Fatal(f"No server of sampler.base_url has answered for {waited}. {self._last_loss}".strip()))
            await self._next_change()

    async def _next_change(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), POLL_SECONDS)
        if self._failure:
            raise self._failure

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self._announce()

    async def _keep(self, server: VllmServer) -> None:
        deaths = 0
        while deaths <= server.lives:
            try:
                reason = await self._serve(server)
            except Exception as error:
                if not deaths and not isinstance(error, Down):  # it never worked, so the cause is not chance
                    return self._fail(error if not self._started else Fatal(describe(error)))
                reason = describe(error)
            deaths += 1
            self._last_loss = f"{server.name} is down: {reason.rstrip('.')}.{server.advice}"
            log.warning(
                "%s%s", self._last_loss, " Its requests go on when one is up." if deaths <= server.lives else ""
            )
            await server.stop()
            await asyncio.sleep(POLL_SECONDS)
        if all(keeper.done() or keeper is asyncio.current_task() for keeper in self._keepers) or not self._started:
            self._fail(Fatal(f"{self._last_loss} It has used up its sampler.restarts={server.lives}."))

    async def _serve(self, server: VllmServer) -> str:
        """One life of a server. Returns why it ended."""
        async with AsyncExitStack() as life, AsyncExitStack() as no_updates:
            crowded = self._sleeps and self._started  # the GPU has no room for a start during an update
            if crowded:
                await no_updates.enter_async_context(self._between_updates())
            client = await life.enter_async_context(aclosing(await server.connect()))
            life.push_async_callback(cancel, [watching := asyncio.create_task(self._watch(client))])
            life.callback(self._clients.pop, server, None)
            if not crowded:
                await no_updates.enter_async_context(self._between_updates())
            await self._admit(server, client)
            await no_updates.aclose()
            return await watching

    @asynccontextmanager
    async def _between_updates(self) -> AsyncIterator[None]:
        while True:
            async with self._weights_lock:
                if self._weights:
                    yield
                    return
            await self._next_change()

    async def _watch(self, client: Client) -> str:
        reason = await client.watch()
        await client.aclose()  # whatever waits on a frozen server now fails
        return reason

    async def _admit(self, server: VllmServer, client: Client) -> None:
        assert self._weights
        async with deadline(self._settings.timeout, f"Loading weights into {server.name}", "sampler.timeout"):
            await self._sync.stage(self._weights)
            await self._sync.load(self._weights, [client])
        self._clients[server] = client
        self._announce()


def _rest(request: Request, ids: list[int]) -> Request:
    if not ids:
        return request
    seed = derive_seed(request.seed, len(ids))  # the same seed would repeat the draws
    return replace(request, prompt_ids=request.prompt_ids + ids, max_tokens=request.max_tokens - len(ids), seed=seed)
