"""The places that a run's vLLM servers fill: one that rlexp starts and restarts, or one that others run."""

import asyncio
import os
import secrets
import shlex
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlexp.core.errors import Fault, UserError
from rlexp.core.models import Model, Weights
from rlexp.core.placement import Lost, Place, Worker
from rlexp.core.waiting import deadline, first
from rlexp.models.adapters import holder_of, merged
from rlexp.models.loading import trainable
from rlexp.models.settings import Site
from rlexp.models.vllm import probe, process
from rlexp.models.vllm.client import HEALTH_SECONDS, POLL_SECONDS, Client, Down, Refused
from rlexp.models.vllm.settings import VllmOptions

BNB_PLUGIN = "vllm-bnb-plugin"


class VllmServer:
    name: str
    advice = ""
    # How often it may come back.
    lives: float

    async def connect(self) -> Client:
        """Returns once it answers."""
        raise NotImplementedError

    async def stop(self) -> None:
        pass


def servers_of(settings: VllmOptions, weights: Weights, site: Site) -> list[VllmServer]:
    if weights.lora_rank and weights.places[0].gpus and not weights.bf16:
        raise UserError("On a GPU, vLLM has no adapters in fp32. Set backend.precision=bf16, or sampler=local.")
    if weights.qlora and weights.places[0].gpus and not settings.base_url:
        _check_4_bits(settings.interpreter)
    takes_full_weights = weights.source and not weights.lora_rank
    weights = replace(weights, model=(trainable if takes_full_weights else merged)(weights.model))
    needed = process.needed_options(weights.model, weights.lora_rank, weights.bf16)
    if settings.base_url:
        return [OutsideServer(url, settings, needed) for url in settings.base_url]
    width = settings.tensor_parallel
    beside = _beside(weights.places, width) if settings.colocated else [None] * (settings.gpus // width)
    workers = [
        site.cluster.worker(f"vLLM server {n}", gpus=0 if at else width, beside=at) for n, at in enumerate(beside)
    ]
    logs = site.folder.absolute() / "logs"
    options = needed | process.own_options(settings, bool(weights.places[0].gpus or settings.gpus), weights.qlora)
    return [OwnServer(worker, settings, options, logs / f"vllm-{number}.log") for number, worker in enumerate(workers)]


def _check_4_bits(python: str) -> None:
    if not probe.has_package(python, BNB_PLUGIN):
        raise UserError(f"With trainer.qlora, vLLM needs a plugin. Run: {python} -m pip install {BNB_PLUGIN}")


def _beside(ranks: tuple[Place, ...], width: int) -> list[Any]:
    """A server on each `width` of the learner's GPUs, or one on the CPU."""
    if not ranks[0].gpus:
        return [ranks[0]]
    runs = [ranks[start : start + width] for start in range(0, len(ranks), width)]
    if any(len(run) < width or run[0].node != run[-1].node for run in runs):
        raise UserError("sampler.tensor_parallel must divide the learner's GPUs on each node. Lower it.")
    return [Place(run[0].node, run[0].host, tuple(place.gpus[0] for place in run)) for run in runs]


async def _until_it_answers(client: Client) -> None:
    while not await client.answers():
        await asyncio.sleep(POLL_SECONDS)


class OwnServer(VllmServer):
    def __init__(self, worker: Worker, settings: VllmOptions, options: dict[str, Any], log: Path) -> None:
        self.name = worker.name
        self.lives = settings.restarts
        self.advice = f" Its log is {log}."
        self._worker = worker
        self._settings = settings
        self._options = options
        self._log = log

    async def connect(self) -> Client:
        settings = self._settings
        worker = self._worker
        key = secrets.token_urlsafe()
        async with deadline(settings.start_timeout, f"Starting {self.name} ({self._log})", "sampler.start_timeout"):
            try:
                await worker.start(process.ServerProcess.create, self._log)
                gpu = bool(worker.place.gpus)
                url = await worker.call("launch", settings.interpreter, self._options, worker.place.host, key, gpu)
                async with Client(url, key, settings.timeout).closed_on_failure() as client:
                    if ending := await first(_until_it_answers(client), worker.call("ended")):
                        raise Fault(f"{self.name} did not start: {ending}\nCheck sampler.vllm and sampler.gpu_memory.")
                    await client.introduce()
                    return client
            except Lost as lost:
                raise Down(str(lost)) from None

    async def stop(self) -> None:
        await self._worker.kill()


class OutsideServer(VllmServer):
    lives = float("inf")

    def __init__(self, url: str, settings: VllmOptions, needed: dict[str, Any]) -> None:
        self.name = f"The vLLM server at {url}"
        self._url = url
        self._settings = settings
        self._needed = needed

    async def connect(self) -> Client:
        """It waits without end. The sampler has the deadline, for all such servers together."""
        key = os.environ.get("VLLM_API_KEY")
        async with Client(self._url, key, self._settings.timeout).closed_on_failure() as client:
            await _until_it_answers(client)
            async with deadline(self._settings.timeout, f"Checking {self._url}", "sampler.timeout"):
                await self.check(client)
            return client

    async def check(self, client: Client) -> None:
        await client.introduce()
        try:
            config = await client.config()
        except Refused:
            raise self._unfit("does not let its weights be changed") from None
        if config["model_config"]["logprobs_mode"] != self._needed["logprobs_mode"]:
            raise self._unfit("gives logprobs from before the temperature")
        lora = config.get("lora_config") or {}
        if lora.get("max_lora_rank", 0) < self._needed.get("max_lora_rank", 0):
            raise self._unfit("takes no adapter of this rank")
        if self._needed.get("enable_mixed_moe_lora_format") and not lora.get("enable_mixed_moe_lora_format"):
            raise self._unfit("cannot read the adapters of this model's experts")
        parallel = config["parallel_config"]
        if parallel["data_parallel_size"] > 1:
            raise self._unfit("is data-parallel, where rlexp needs a URL for each copy")
        if (extension := self._needed.get("worker_extension_cls")) and parallel["worker_extension_cls"] != extension:
            raise self._unfit("lacks rlexp's extension, which loads full weights")

    def _unfit(self, why: str) -> UserError:
        variables = [f"{name}={value}" for name, value in (process.NEEDED | {"PYTHONPATH": process.PLUGIN}).items()]
        options = dict(self._needed)
        command = shlex.join([*variables, "vllm", "serve", options.pop("model"), *process.flags(options)])
        return UserError(f"{self.name} {why}. Start it like this:\n{command}")


async def check_running(url: str, settings: VllmOptions, model: Model, lora_rank: int) -> None:
    """Once, without waiting for it to come up."""
    server = OutsideServer(url, settings, process.needed_options(holder_of(model), lora_rank, bf16=True))
    async with aclosing(Client(url, os.environ.get("VLLM_API_KEY"), HEALTH_SECONDS)) as client:
        if not await client.answers():
            raise UserError("it does not answer. Start it, or check sampler.base_url.")
        async with deadline(2 * HEALTH_SECONDS, "Asking for its settings", "the server's resources"):
            await server.check(client)
