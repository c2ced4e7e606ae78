"""One life of one vLLM server, as its HTTP routes show it."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from rlexp.core.errors import Fault, UserError, describe, shorten
from rlexp.core.models import BroadcastLink, Request
from rlexp.runtime.http import HttpClient, Transient

POLL_SECONDS = 1
# A server that is loading weights may be slow to answer, but not this slow.
HEALTH_SECONDS = 60
# vLLM refuses more. The sampler itself cuts a reply at any of the others.
MOST_STOP_TEXTS = 4


class Down(Fault):
    """The server has died, or cannot be reached."""


class Refused(Fault):
    """The server is alive, and will not do this."""


class Client:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url = url
        self._timeout = timeout
        self._http = HttpClient(url, key, "Check sampler.base_url.", use_proxy=False)
        self.in_flight = 0
        self.context: int | None = None
        self.version = -1
        self._base = self._model = ""
        self._progress = 0.0
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def up(self) -> bool:
        return not self._failure.done()

    async def aclose(self) -> None:
        """Requests under way end with `Down`."""
        self._fail("it was closed")
        await self._http.close()

    @asynccontextmanager
    async def closed_on_failure(self) -> AsyncIterator["Client"]:
        try:
            yield self
        except BaseException:
            await self.aclose()
            raise

    async def answers(self) -> bool:
        with suppress(Transient):
            return self.up and (await self._http.request("/health", seconds=HEALTH_SECONDS)).status < 500
        return False

    async def introduce(self) -> None:
        try:
            served = (await self._ask("/v1/models"))["data"]
        except (Refused, KeyError, TypeError) as error:
            raise UserError(
                f"{self.url} does not list its models: {describe(error)}. Check sampler.base_url, and VLLM_API_KEY."
            ) from error
        base = next(model for model in served if not model.get("parent"))
        self._base = self._model = base["id"]
        self.context = base.get("max_model_len")

    async def config(self) -> dict[str, Any]:
        return (await self._ask("/server_info", config_format="json"))["vllm_config"]

    async def watch(self) -> str:
        """Returns once the server has failed, with the reason."""
        while not (await asyncio.wait([self._failure], timeout=POLL_SECONDS))[0]:
            if not await self.answers():
                self._fail("it does not answer")
            elif self.in_flight and time.monotonic() - self._progress > self._timeout:
                self._fail(f"it finished no reply in {self._timeout:g} s (sampler.timeout)")
        return self._failure.result()

    async def complete(self, request: Request) -> tuple[list[int], list[float], str]:
        """The ids, their logprobs, and why they end: `stop`, `length` or `abort`."""
        if not self.in_flight:
            self._progress = time.monotonic()
        self.in_flight += 1
        try:
            (choice,) = (await self._ask("/v1/completions", _body(request) | {"model": self._model}))["choices"]
        finally:
            self.in_flight -= 1
        self._progress = time.monotonic()
        ids = choice["token_ids"] or []
        logprobs = (choice["logprobs"] or {}).get("token_logprobs", [])
        if len(ids) != len(logprobs) or None in logprobs or choice["finish_reason"] not in ("stop", "length", "abort"):
            raise Refused(f"vLLM gave {len(ids)} ids and {len(logprobs)} logprobs, ending in {choice['finish_reason']}")
        return ids, logprobs, choice["finish_reason"]

    async def drain(self) -> None:
        """Cuts the running replies short. They come back as far as they got, so each token's weights are known."""
        while self.in_flight:  # a request may still have been on its way
            await self._ask("/abort_requests", {})
            await asyncio.sleep(0.02)

    async def sleep(self) -> None:
        await self._ask("/sleep", {}, level="1")

    async def wake(self) -> None:
        await self._ask("/wake_up", {})

    async def load_adapter(self, folder: Path) -> None:
        name = f"rlexp-{uuid.uuid4().hex}"  # never one that a broken connection or a killed run has left there
        body = {"lora_name": name, "lora_path": str(folder), "is_3d_lora_weight": _stacks_experts(folder)}
        await self._ask("/v1/load_lora_adapter", body)
        await self.drop_adapter()
        self._model = name

    async def drop_adapter(self) -> None:
        if self._model != self._base:
            await self._ask("/v1/unload_lora_adapter", {"lora_name": self._model})
            self._model = self._base

    async def load(self, folder: Path) -> None:
        await self._on_workers("rlexp_load", str(folder))

    async def receive(self, link: BroadcastLink) -> None:
        await self._on_workers("rlexp_receive", link.host, link.port, link.receivers)

    async def workers(self) -> int:
        return len((await self._on_workers("rlexp_count"))["results"])

    async def forget_prefixes(self) -> None:
        while not (await self._ask("/reset_prefix_cache", {}))["success"]:  # aborted replies still hold blocks
            await asyncio.sleep(0.05)

    async def _on_workers(self, method: str, *args: Any) -> Any:
        return await self._ask("/collective_rpc", {"method": method, "args": args})

    async def _ask(self, route: str, body: Any = None, **query: str) -> Any:
        """It never tries again: a connection that breaks means that the server has died."""
        if not self.up:
            raise Down(self._failure.result())
        try:
            response = await self._http.request(route, body, seconds=None, query=query, follow_redirects=True)
        except Transient as error:
            raise self._fail(f"it {shorten(str(error))}") from error
        if response.status < 300:
            return json.loads(response.text) if "json" in response.headers.get("Content-Type", "") else None
        cause = f"vLLM answered {route} with {response.status}: {shorten(response.text, 400)}"
        if response.status >= 500 and not await self.answers():
            raise self._fail(cause)
        raise Refused(cause)

    def _fail(self, reason: str) -> Down:
        if self.up:
            self._failure.set_result(reason)
        return Down(self._failure.result())


def _stacks_experts(folder: Path) -> bool:
    """Whether an adapter has one matrix for all the experts of a layer, which vLLM must be told."""
    from safetensors import safe_open

    return any(".experts.lora_" in name for name in safe_open(folder / "adapter_model.safetensors", "numpy").keys())  # noqa: SIM118


def _body(request: Request) -> dict[str, Any]:
    return {
        "prompt": request.prompt_ids,
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "seed": request.seed,
        # Each is sent, or a server might take it from the model's generation config.
        "top_p": request.top_p or 1,
        "top_k": request.top_k or 0,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "ignore_eos": True,
        "stop_token_ids": sorted(request.stop_ids),
        "stop": request.stop_texts.texts[:MOST_STOP_TEXTS] if request.stop_texts else [],
        "skip_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
    }
