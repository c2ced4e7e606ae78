"""Estimates of a run's memory and disk. They are pure: a model is only its `Shape` here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlexp.core.errors import UserError
from rlexp.models.compute import CHUNK_LOGITS
from rlexp.models.settings import SPARE_STATES, ServerShare

GB = 1e9
# CUDA's context and torch's libraries.
OVERHEAD = 1 * GB
NF4_BYTES = 0.52
FUSED_TILE = 0.3 * GB
# The share of a GPU that vLLM and a resting learner fill. The rest is for weights on their way between them.
SHARED_ROOM = 0.92
LEAST_SERVER_SHARE = 0.05
# The host memory of a process that has loaded CUDA, and the most that a GPU can hold.
PROCESS = 8 * GB
LARGEST_GPU = 200 * GB
ADVISED_RANK = 16
ADVISED_BATCH = 16
MOST_GPUS = 1024


@dataclass(frozen=True, kw_only=True)
class Shape:
    parameters: int
    # The parameters that each rank of LoRA adds.
    adapted: int
    # Those in linear layers, which QLoRA holds in 4 bits.
    quantizable: int = 0
    # Those in a mixture's experts, and how many experts a token goes to.
    in_experts: int = 0
    routed: int = 0
    layers: int
    hidden: int
    heads: int
    # The width of the feed-forward layers that one token passes through.
    inner: int
    vocabulary: int
    # Numbers in the keys and values of one token.
    cached: int
    # Numbers in the recurrent layers' states of one sequence.
    recurrent: int = 0
    context: int

    def trained(self, lora_rank: int) -> int:
        return lora_rank * self.adapted or self.parameters


class Need(NamedTuple):
    part: str
    takes: float
    has: float

    def __str__(self) -> str:
        return f"{self.part} takes about {self.takes / GB:.1f} of {self.has / GB:.1f} GB"


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """All that decides how much memory a run takes."""

    shape: Shape
    # Of one GPU, or without any of the machine. None if it cannot be known here.
    room: float | None
    gpus: int
    ranks: int
    sequence_parallel: int = 1
    # Bytes of a number in the arithmetic.
    width: int
    lora_rank: int
    qlora: bool = False
    optimizer_bytes: int
    has_reference: bool
    prompt_tokens: int
    # The most that a conversation of several turns may hold, or 0.
    episode_tokens: int
    reply_tokens: int = 0
    # The most tokens that a step or an evaluation holds, and that a step does.
    batch_tokens: int = 0
    step_tokens: int = 0
    pack_tokens: int = 0
    checkpointing: bool = False
    sharded: bool = False
    # Of the local sampler. None with any other.
    cache_tokens: int | None
    # The sequences that it decodes together. 0 with any other.
    max_batch: int = 0
    server: ServerShare | None

    @property
    def row(self) -> int:
        return self.prompt_tokens + self.reply_tokens

    @property
    def _stored_weights(self) -> float:
        """As a sampler holds them, and as the learner does if they are frozen."""
        quantized = self.shape.quantizable if self.qlora else 0
        return (self.shape.parameters - quantized) * self.width + quantized * NF4_BYTES

    @property
    def server_share(self) -> float | None:
        """Of each GPU, if vLLM is to take what the resting learner leaves."""
        if not self.server or self.server.share or not self.room:
            return None
        return max(LEAST_SERVER_SHARE, math.floor(100 * (SHARED_ROOM - self.resting / self.room)) / 100)

    @property
    def resting(self) -> float:
        """The bytes of one rank between updates."""
        frozen = self._stored_weights if self.lora_rank else 4 * self.shape.parameters * self.has_reference
        state = (4 + self.optimizer_bytes) * self.shape.trained(self.lora_rank)  # trained weights are fp32
        buckets = 4 * self.shape.trained(self.lora_rank) if self.ranks > 1 and not self.sharded else 0  # DDP's
        return (frozen + state) / self._shards + buckets + OVERHEAD

    @property
    def _gradient(self) -> float:
        return 4 * self.shape.trained(self.lora_rank) / self._shards

    @property
    def state_bytes(self) -> int:
        """The least that an update allocates."""
        return int(self.resting - OVERHEAD + self._gradient)

    @property
    def update(self) -> float:
        """Counted on fake tensors, with layers that are not compiled."""
        # Autocast's bf16 copy of the weights.
        copy = 2 * self.shape.trained(self.lora_rank) if self._shards == 1 and self.width == 2 else 0
        return self.resting + self._gradient + copy + self._activations + self._head + self._gathered

    @property
    def _pass_tokens(self) -> int:
        """Of one rank. Rows with a long prompt may join one that is over the budget."""
        budget = self.pack_tokens * self.sequence_parallel
        if self.row > budget and self.prompt_tokens > budget // 2:
            return (self.row + budget // 2) // self.sequence_parallel
        return max(budget, self.row) // self.sequence_parallel

    @property
    def _activations(self) -> float:
        shape = self.shape
        residual = self.width if self.lora_rank or self._shards > 1 else 4
        per_hidden = 8 * self.width + 4 * residual + 2 * self.width * shape.routed
        layer: float = self._pass_tokens * (per_hidden * shape.hidden + 4 * self.width * shape.inner)
        if self.lora_rank:  # PEFT adds an adapter to a copy of the experts
            layer += self.width * shape.in_experts / shape.layers
        if not self.checkpointing:
            return shape.layers * layer
        return layer + shape.layers * self._pass_tokens * shape.hidden * residual

    @property
    def _head(self) -> float:
        shape = self.shape
        if self.gpus and self.width == 2:  # fused, with a gradient of its own for each pack
            return FUSED_TILE + (0 if self.lora_rank else 4 * shape.vocabulary * shape.hidden)
        return 12 * min(CHUNK_LOGITS, self._pass_tokens * shape.vocabulary)

    @property
    def _gathered(self) -> float:
        """Under FSDP: the embedding, the head and two layers, with their gradients."""
        shape = self.shape
        whole = 2 * shape.vocabulary * shape.hidden + 2 * shape.parameters / shape.layers
        return whole * self.width * (1 if self.lora_rank else 2) if self._shards > 1 else 0

    @property
    def sampling(self) -> float:
        """With the local sampler, which on a CPU without rlexp's kernels keeps a repacked copy of fp32 weights."""
        tokens = max(self.row, min(self.cache_tokens or 0, self.batch_tokens))
        repacked = 4 * self.shape.parameters if self.width == 4 and not self.gpus else 0
        tokens += min(tokens, self.cache_tokens or 0)  # long replies are decoded from a second copy
        states = 4 * self.shape.recurrent * (self.max_batch + SPARE_STATES)  # always in fp32
        return self.resting + repacked + states + tokens * self.shape.cached * self.width

    @property
    def kept_tokens(self) -> int:
        """Those of a step, whose activations a CPU may keep from sampling for the update."""
        return 0 if self.gpus or self.ranks > 1 or not self.cache_tokens else self.step_tokens + self.prompt_tokens

    @property
    def spare_bytes(self) -> float:
        return max(0, (self.room or 0) - max(self.update, self.sampling))

    @property
    def _shards(self) -> int:
        return self.ranks if self.sharded else 1

    def needs(self) -> list[Need]:
        if not self.room:
            return []
        neighbours = 1 if self.gpus else self.ranks
        found = [Need("the update", self.update * neighbours, self.room)]
        if self.cache_tokens:
            found.append(Need("sampling", self.sampling + self.resting * (neighbours - 1), self.room))
        if server := self.server:
            cache = self.shape.cached * self.width * (server.context or self.row)
            takes = (self._stored_weights + cache) / server.tensor_parallel + OVERHEAD
            if not server.share:
                return [*found, Need("vLLM with the resting learner", takes + self.resting, SHARED_ROOM * self.room)]
            share = server.share * self.room
            found.append(Need("vLLM", takes, share))
            if server.colocated:
                learner = self.resting if server.sleeps else self.update
                found.append(Need("the learner beside vLLM", learner, self.room - share))
        return found

    def fits(self, share: float = 1) -> bool:
        """Of the learner's parts. vLLM's own share follows from none of the choices here."""
        return all(need.takes <= share * need.has for need in self.needs() if need.part != "vLLM")


def disk_needed(shape: Shape, lora_rank: int, checkpoints: int, warm_start: bool) -> float:
    """Checkpoints with their optimizer, the final model, and that of a warm start."""
    return checkpoints * 12 * shape.trained(lora_rank) + 4 * shape.parameters * (1 + warm_start)


def host_memory(shape: Shape, lora_rank: int, ranks: int, sharded: bool, server_gpus: int, server_width: int) -> float:
    """Of a node with so many of the learner's ranks, and so many GPUs of servers that each take `server_width`."""
    state = 12 * shape.trained(lora_rank)
    # Ranks that shard read their parts at once. Otherwise the first copies the whole state to save it.
    learner = 4 * shape.parameters if sharded else min(state, LARGEST_GPU)
    asleep = 2 * shape.parameters * server_gpus / server_width
    on_their_way = 2 * shape.trained(lora_rank)
    return PROCESS * (1 + ranks + server_gpus) + learner + asleep + on_their_way


def check_memory(footprint: Footprint) -> str:
    if (server := footprint.server) and footprint.shape.heads % server.tensor_parallel:
        heads = footprint.shape.heads
        raise UserError(f"vLLM cannot split the model's {heads} heads evenly. Change sampler.tensor_parallel.")
    needs = footprint.needs()
    short = [need for need in needs if need.takes > need.has]
    if not short:
        return "; ".join(map(str, needs))
    lines = [f"{need}. {_ADVICE.get(need.part, '')}".strip() for need in short]
    if not footprint.fits():
        ways = ", or with ".join(_ways_to_fit(footprint))
        lines.append(f"It would fit with {ways}." if ways else "It needs a smaller model, or a larger machine.")
    raise UserError("\n".join(["the run does not fit in memory:", *lines]))


_ADVICE = {
    "vLLM": "Lower sampler.vllm.max_model_len, or raise sampler.gpu_memory or sampler.tensor_parallel.",
    "vLLM with the resting learner": "Raise sampler.tensor_parallel, or give vLLM its own with sampler.gpus.",
    "the learner beside vLLM": "Lower sampler.gpu_memory, or give vLLM its own with sampler.gpus.",
}


def _ways_to_fit(given: Footprint) -> Iterator[str]:
    """Overrides, each of which the same estimate has passed."""
    lean = replace(
        given,
        checkpointing=True,
        pack_tokens=min(given.pack_tokens, given.row),
        cache_tokens=given.cache_tokens and min(given.cache_tokens, given.row),
        max_batch=min(given.max_batch, ADVISED_BATCH) if given.shape.recurrent else given.max_batch,
    )
    changed = {
        "trainer.gradient_checkpointing=true": not given.checkpointing,
        f"trainer.pack_tokens={lean.pack_tokens}": lean.pack_tokens < given.pack_tokens,
        f"sampler.cache_tokens={lean.cache_tokens}": lean.cache_tokens != given.cache_tokens,
        f"sampler.max_batch={lean.max_batch}": lean.max_batch < given.max_batch,
    }
    savings = [override for override, differs in changed.items() if differs]
    if lean.fits():
        yield " ".join(savings)
    ways = {}
    if not given.lora_rank:
        ways[f"trainer.lora_rank={ADVISED_RANK}"] = {"lora_rank": ADVISED_RANK}
    elif given.gpus and not given.qlora and not given.sharded:
        ways["trainer.qlora=true"] = {"qlora": True}
    counts = (count for count in _doubling(max(2, given.gpus)) if given.gpus and not given.qlora)
    if count := next((n for n in counts if replace(lean, gpus=n, ranks=n, sharded=True).fits()), None):
        ways[f"backend.gpus={count} backend.parallel=fsdp"] = {"gpus": count, "ranks": count, "sharded": True}
    limits = (given.reply_tokens // divisor for divisor in _doubling(2) if divisor <= given.reply_tokens)
    if limit := next((n for n in limits if replace(lean, reply_tokens=n).fits()), None):
        ways[f"sampler.max_tokens={limit}"] = {"reply_tokens": limit}
    for overrides, change in ways.items():
        if replace(given, **change).fits():  # type: ignore[arg-type]
            yield overrides
        elif not lean.fits() and replace(lean, **change).fits():  # type: ignore[arg-type]
            yield " ".join([overrides, *savings])


def _doubling(number: int) -> Iterator[int]:
    while number <= MOST_GPUS:
        yield number
        number *= 2
