"""The built-in sampler: an async front on an engine that runs the learner's own network."""

import asyncio
import random
from collections import deque

import torch
from torch import Tensor

from rlexp.core.errors import Fatal, Fault, describe
from rlexp.core.models import Completion, Request, Weights
from rlexp.core.waiting import deadline
from rlexp.models.compute import compute
from rlexp.models.engines import Engine, PlainEngine, Sequence, TreeEngine
from rlexp.models.network import Network
from rlexp.models.settings import LocalOptions

# Packing the weights costs about what this many passes gain from it.
PACK_AFTER = 16
# It divides the size of most vocabularies.
STRETCH = 128


class LocalSampler:
    context: int | None = None

    def __init__(self, settings: LocalOptions, weights: Weights) -> None:
        self._settings = settings
        self._weights = weights
        self._open: set[Sequence] = set()
        self._arrived: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()  # only the compute thread touches it during a pass
        self._engine: Engine | None = None
        self._pump: asyncio.Task[None] | None = None
        self._passes = 0
        self._paused = False
        self._failure: Fault | None = None

    async def sample(self, request: Request) -> Completion:
        if self._failure:
            raise self._failure
        sequence = Sequence(request, asyncio.get_running_loop().create_future(), random.Random(request.seed))
        self._open.add(sequence)
        self._arrived.append(sequence)
        self._wake()
        try:
            return await sequence.result
        finally:
            self._open.discard(sequence)

    async def pause(self) -> None:
        await self._halt()

    async def _halt(self) -> None:
        self._paused = True
        if self._pump:
            await asyncio.shield(self._pump)
        if self._engine:  # its keys and values belong to the old weights, so running sequences prefill again
            self._waiting.extendleft(reversed(self._engine.running))
            self._engine = None
            self._passes = 0
            self._weights.handle.linears.unpack()

    async def resume(self, weights: Weights) -> None:
        await self._halt()
        self._weights = weights
        self._paused = False
        self._wake()

    async def close(self) -> None:
        self._fail(Fatal("The sampler is closed."))
        await self._halt()

    def _wake(self) -> None:
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            await self._let_requests_arrive()
            while self._open and not self._paused:
                self._waiting = deque(s for s in (*self._waiting, *self._arrived) if not s.ended)
                self._arrived = []
                async with deadline(self._settings.timeout, "Sampling one token", "sampler.timeout"):
                    served = await compute(self._pass, "sampling", "sampler.max_batch or sampler.cache_tokens")
                for sequence in served:
                    if sequence.ended and not sequence.result.done():
                        self._open.discard(sequence)
                        sequence.result.set_result(_completion(sequence))
        except Exception as error:
            self._fail(Fatal(f"The sampler failed: {describe(error)}"))

    async def _let_requests_arrive(self) -> None:
        """Requests that were started together get one prefill."""
        seen = -1
        while seen != len(self._arrived):
            seen = len(self._arrived)
            await asyncio.sleep(0)

    def _fail(self, failure: Fault) -> None:
        self._failure = self._failure or failure
        for sequence in self._open:
            if not sequence.result.done():
                sequence.result.set_exception(self._failure)

    @torch.inference_mode()
    def _pass(self) -> list[Sequence]:
        network: Network = self._weights.handle
        if self._engine is None:
            kind = TreeEngine if self._settings.share_prefixes and not network.tree_obstacle else PlainEngine
            self._engine = kind(network, self._settings.max_batch, self._settings.cache_tokens)
        self._passes += 1
        if self._passes == PACK_AFTER:
            network.linears.pack()
        served, hidden, rows = self._engine.advance(self._waiting)
        if served:
            logits = network.logits(hidden, samples=True)
            if rows != list(range(len(logits))):
                logits = logits.index_select(0, torch.tensor(rows, device=logits.device))
            for sequence, token, logprob in zip(served, *_draw(logits, served), strict=True):
                sequence.add(token, logprob, self._weights.version)
        return served


def _draw(logits: Tensor, sequences: list[Sequence]) -> tuple[list[int], list[float]]:
    """One uniform number a token, from the sequence's own generator: its neighbours do not change its draw."""
    temperatures = logits.new_tensor([[sequence.request.temperature or 1] for sequence in sequences])
    probs = logits.div_(temperatures).softmax(-1)
    for row, sequence in enumerate(sequences):
        if sequence.request.top_p or sequence.request.top_k:
            probs[row] = _truncated(probs[row], sequence.request)
    # First a stretch of the vocabulary, then a token in it. A running sum over all of it would cost more than a layer.
    padding = -probs.size(1) % STRETCH
    stretches = (torch.nn.functional.pad(probs, (0, padding)) if padding else probs).unflatten(1, (-1, STRETCH))
    cumulative = stretches.sum(-1).cumsum(-1)
    total = cumulative[:, -1:]
    if not torch.isfinite(total).all():
        raise Fault("the model's logits are not finite. If it was training, lower trainer.lr.")
    points = total * logits.new_tensor([[1 - sequence.rng.random()] for sequence in sequences])
    stretch = torch.searchsorted(cumulative, points)
    inside = stretches[torch.arange(len(probs)), stretch[:, 0]].cumsum(-1)
    left = inside[:, -1:] - (cumulative.gather(1, stretch) - points)
    tokens = stretch * STRETCH + torch.searchsorted(inside, left.clamp(min=torch.finfo(left.dtype).tiny))
    if greedy := [row for row, sequence in enumerate(sequences) if not sequence.request.temperature]:
        tokens[greedy] = probs[greedy].argmax(-1, keepdim=True)
    return tokens[:, 0].tolist(), probs.gather(1, tokens)[:, 0].log().tolist()


def _truncated(probs: Tensor, request: Request) -> Tensor:
    """As in transformers and vLLM: `top_k` first, then the fewest tokens that reach `top_p` of what is left."""
    likeliest, tokens = probs.topk(min(request.top_k or len(probs), len(probs)))
    before = likeliest.cumsum(0) - likeliest
    kept = likeliest * (before < (request.top_p or 2) * likeliest.sum())
    return torch.zeros_like(probs).scatter_(0, tokens, kept / kept.sum())


def _completion(sequence: Sequence) -> Completion:
    return Completion(
        ids=sequence.ids,
        logprobs=sequence.logprobs,
        versions=sequence.versions,
        finish="stop" if sequence.stopped else "length",
    )
