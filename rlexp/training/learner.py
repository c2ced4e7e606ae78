"""The learner of `backend=trl`: the only one, or one rank of several."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlexp.config.code import is_code
from rlexp.core.errors import UserError
from rlexp.core.models import BroadcastLink, Learner, Weights
from rlexp.core.placement import Place
from rlexp.core.records import Row
from rlexp.models import cpu
from rlexp.models.activations import Activations
from rlexp.models.compute import compute, is_out_of_memory
from rlexp.models.logprobs import pack_logprobs
from rlexp.models.network import Network
from rlexp.models.packing import FlatPack, Pack, flat_packs, tree_packs
from rlexp.models.varlen import KEYS_PER_TOKEN
from rlexp.training import export, fast_paths, state, team, weights
from rlexp.training.backend import Job, TrlSettings
from rlexp.training.links import Links
from rlexp.training.shards import Shards, load_shards
from rlexp.training.team import Spread
from rlexp.training.tokens import Tokens
from rlexp.training.trl_adapter import RowTrainer

log = logging.getLogger(__name__)

TO_LOWER = "trainer.pack_tokens or sampler.max_tokens, or set trainer.gradient_checkpointing=true"
# Below this saving in tokens, a tree's gathering of keys costs about what its sharing saves.
TREE_SAVING = 0.1
# One update in so many reuses nothing, or the gap to the sampler's logprobs could not show a fault in its layers.
AFRESH_EVERY = 16
# It has no weight, and lets a rank with too little work keep in step with the others.
FILLER = FlatPack([Row(ids=[0, 0], positions=[1])])


class TrlLearner(Learner):
    def __init__(self, job: Job, backend: TrlSettings, place: Place) -> None:
        gpu = bool(place.gpus)
        trainer = job.trainer
        if gpu and not torch.cuda.is_available():
            raise UserError("torch cannot use this machine's GPU. Install a CUDA build of it, or set backend.gpus=0.")
        has_bf16 = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        bf16 = backend.precision == "bf16" or (backend.precision == "auto" and has_bf16)
        if bf16 and not gpu and not cpu.has_bf16():
            log.warning(
                "This processor has no bf16 instructions, so it is several times slower than backend.precision=fp32."
            )
        sharded = backend.parallel == "fsdp" and team.size() > 1
        self._job = job
        self._place = place
        self._backend = backend
        # A small step is lost in bf16 weights, so only frozen weights are stored that way.
        model = self._load(torch.bfloat16 if bf16 and trainer.lora_rank else torch.float32, sharded)
        start = weights.fingerprint(model)
        shards = Shards(model) if sharded else None
        self.trl = trl = RowTrainer(model, start, job, gpu)
        self._spread = Spread(trl.model, trl.accelerator, shards, bf16)
        self.network = self._network(self._spread, model, bf16)
        if team.size() == 1:
            self.network.linears.add_gradients_in_place(model.get_input_embeddings())
        if job.kept_tokens and backend.reuse_activations and trainer.packing != "flat" and not trainer.is_supervised:
            self.network.activations = Activations.of(model, job.kept_tokens, job.spare_bytes)
        self._reference = None
        if trainer.kl and not trainer.lora_rank:
            reference = self._load(torch.float32, sharded).requires_grad_(False)
            spread = Spread(reference, trl.accelerator, Shards(reference) if sharded else None, bf16)
            self._reference = spread, self._network(spread, reference, bf16)
        trl.add_optimizer()
        if not gpu and not sharded:
            trl.allocate_moments()
        self._trained = weights.trained(trl.model)
        self._links = Links(place.host, self.network.device, backend.timeout)
        self._sent_as = torch.bfloat16 if bf16 else torch.float32
        self._pack_tokens = trainer.pack_tokens * backend.sequence_parallel

    def _load(self, dtype: torch.dtype, sharded: bool) -> Any:
        gpu = bool(self._place.gpus)
        if sharded:
            return load_shards(lambda: weights.load(self._job, dtype), team.mesh(gpu))
        return weights.load(self._job, dtype, "cuda" if gpu else "cpu")

    def rehearse(self, prompt: int, reply: int) -> None:
        """A pass over the longest row, so that it cannot end the run hours later. It leaves no gradient."""
        length = prompt + reply
        gpu = bool(self._place.gpus)
        # A GPU also gets a full pack, an earlier pack's gradient and room for Adam's moments. On a CPU the first two
        # would only take time.
        room = max(length, self._pack_tokens) if gpu else length
        rows = []
        for number, start in enumerate(range(0, room - 1, length)):
            size = min(length, room - start)
            first = number % self.network.config.vocab_size  # so that rows share nothing
            rows.append(Row(ids=[first] * size, positions=list(range(max(1, size - reply), size))))
        pack = self._packs(rows)[0]
        copies = self._job.trainer.optimizer_bytes // 4 if gpu else 0
        moments = [torch.empty_like(parameter) for parameter in self._trained.values() for _ in range(copies)]
        for own in [FILLER, pack] if gpu else [pack]:
            self._spread.run(partial(pack_logprobs, self.network, own, 1)).logprobs.sum().backward()
        self.trl.optimizer.zero_grad()
        moments.clear()

    def _network(self, spread: Spread, model: torch.nn.Module, bf16: bool) -> Network:
        trainer = self._job.trainer
        paths = []
        if bf16 and not (trainer.lora_rank or spread.sharded):  # otherwise they are in bf16 already
            weights.cast_experts(model)
        with torch.no_grad():
            network = spread.run(lambda: Network(model, bf16))
            obstacle = spread.run(lambda: network.tree_obstacle)  # asking also switches its attention
            if bf16 and self._place.gpus:
                paths = spread.run(lambda: fast_paths.suited(network, self._backend, trainer, spread.sharded))
        network.sequence_group = team.sequence_group(self._backend.sequence_parallel)
        name = self._job.model.name
        if network.sequence_group and (obstacle or network.has_scans):
            why = obstacle or "it has convolution or recurrent layers"
            raise UserError(f"backend.sequence_parallel does not suit {name}: {why}. Set it to 1.")
        if obstacle and trainer.packing == "tree":
            raise UserError(f"trainer.packing=tree does not suit {name}: {obstacle}. Use trainer.packing=auto.")
        if obstacle and not self._place.gpus:
            log.warning("This model computes a prompt again for each rollout, which is slower, as %s.", obstacle)
        if fast_paths.COMPILED in paths:
            fast_paths.compile_layers(network)
        if trainer.gradient_checkpointing:
            weights.recompute_layers(model)
        if paths:
            encode = partial(self.trl.processing_class.encode, add_special_tokens=False)
            log.debug("Fast paths: %s", fast_paths.switch_on(paths, network, spread, encode, trainer.pack_tokens))
        return network

    async def step(self, *parts: list[Row]) -> dict[str, float]:
        if not self.trl.lr_scheduler.last_epoch % AFRESH_EVERY:
            self.network.activations.follow({})
        metrics = await compute(lambda: self.backward(*parts) | self._update(), "the update", TO_LOWER)
        return {name: value for name, value in metrics.items() if math.isfinite(value)}  # JSON has no NaN

    async def logprobs(self, *parts: list[Row]) -> list[list[float]]:
        return await compute(lambda: self._logprobs(*parts), "scoring", TO_LOWER)

    async def publish(self, version: int) -> Weights:
        if self._place.gpus:  # a colocated vLLM needs that memory to wake up in
            await compute(torch.cuda.empty_cache, "publishing", TO_LOWER)
        return Weights(
            version=version,
            model=self._job.model,
            source=self,
            handle=self.network,
            lora_rank=self._job.trainer.lora_rank,
            qlora=self._job.trainer.qlora,
            size=sum(tensor.nbytes for _, tensor in self._published(on_meta=True)),
            bf16=self.network.bf16,
            places=(self._place,),
        )

    async def write(self, folder: Path, as_loaded: bool = False) -> None:
        model = self.trl.model
        if self._job.trainer.lora_rank:
            write = partial(export.write_adapter, model, self._published(), folder, as_loaded)
        else:
            write = partial(export.write_tensors, model, self._published() if as_loaded else self._for_vllm(), folder)
        await compute(write, "publishing", TO_LOWER)

    async def link(self, receivers: int) -> BroadcastLink:
        if not team.leads():
            return BroadcastLink("", 0, 0)
        return self._links.open(receivers, self._for_vllm(on_meta=True))

    async def send(self, links: list[BroadcastLink]) -> None:
        tensors = (tensor for _, tensor in self._for_vllm())
        await compute(lambda: self._links.send(links if team.leads() else [], tensors), "publishing", TO_LOWER)

    async def save(self, folder: Path) -> None:
        await compute(lambda: state.save(self.trl, folder), "saving", TO_LOWER)

    async def load(self, folder: Path) -> None:
        self.network.activations.follow({})
        await compute(lambda: state.load(self.trl, folder, self._job), "loading", TO_LOWER)

    async def export(self, folder: Path) -> None:
        await compute(lambda: export.export(self.trl.model, self._job, folder), "saving", TO_LOWER)

    def packs(self, *parts: list[Row]) -> list[Pack]:
        """Each part is packed by itself. Rows that share a pack share logits, and so a temperature."""
        packs = []
        for rows in parts:
            for temperature in dict.fromkeys(row.temperature for row in rows):
                packs += self._packs([row for row in rows if row.temperature == temperature])
        return packs

    def _packs(self, rows: list[Row]) -> list[Pack]:
        packing = self._job.trainer.packing
        budget = self._pack_tokens
        if self.network.varlen:
            return tree_packs(rows, budget, KEYS_PER_TOKEN)
        if packing == "tree" or self.network.sequence_group:
            return tree_packs(rows, budget)
        if packing == "auto" and self.network.attends_in_kernels:
            return tree_packs(rows, budget)
        flat = flat_packs(rows, budget)
        # Trees in blocks have been measured faster on a CPU only.
        if packing == "flat" or self.network.tree_obstacle or self.network.device.type != "cpu":
            return flat
        trees = tree_packs(rows, budget)
        return trees if _tokens(trees) < (1 - TREE_SAVING) * _tokens(flat) else flat

    def _in_step(self, packs: list[Pack]) -> list[Pack]:
        """FSDP communicates in every pass."""
        return packs + [FILLER] * (max(team.share(len(packs))) - len(packs)) if self._spread.sharded else packs

    def backward(self, *parts: list[Row]) -> dict[str, float]:
        """Adds the gradient of all ranks' rows to the parameters."""
        while not (found := self._try_packs(self.packs(*parts))):
            self.trl.optimizer.zero_grad()
            torch.cuda.empty_cache()
            log.warning("Memory ran out in an update. It starts again, in packs of %d tokens.", self._pack_tokens)
        if self._spread.replicated and any(team.share(any(parts))):
            # DDP averages in a pass of its own, so that until here a rank can start again alone.
            (self._spread.run(partial(pack_logprobs, self.network, FILLER, 1))[0].sum() * 0).backward()
        return _over_ranks(*found)

    def _try_packs(self, packs: list[Pack]) -> tuple[dict[str, float], Counter[str], float] | None:
        """None if memory ran out, and smaller packs have been chosen. The rows' weights keep the gradient the same."""
        try:
            return self._add_gradient(packs)
        except (MemoryError, RuntimeError) as error:
            divisible = [pack.tokens for pack in packs if len(pack.rows) > 1]
            # Under FSDP the other ranks are waiting inside a layer.
            if not is_out_of_memory(error) or self._spread.sharded or not divisible or self._pack_tokens == 1:
                raise
        self._pack_tokens = max(1, min(self._pack_tokens, max(divisible)) // 2)
        return None

    def _add_gradient(self, own: list[Pack]) -> tuple[dict[str, float], Counter[str], float]:
        job = self._job
        trainer = self._job.trainer
        entropy_gradient = trainer.entropy_bonus > 0 or is_code(trainer.loss)
        groups = team.size() // self._backend.sequence_parallel  # they average, and the weights are meant for a sum
        sums: Counter[str] = Counter()
        loss = 0.0
        widest_gap = 0.0
        for pack in self._in_step(own):
            reference = self._reference_logprobs(pack)
            work = partial(pack_logprobs, self.network, pack, job.temperature, entropy_gradient)
            scored = self._spread.run(work, averages=False)
            if pack is FILLER:
                (scored[0].sum() * 0).backward()
                continue
            tokens = Tokens.of(pack.rows, scored, reference, trainer.importance_cap * job.off_policy)
            pack_loss = self.trl.token_loss(tokens)
            loss = loss + pack_loss.item()
            widest_gap = max(widest_gap, tokens.gap.max().item())
            sums.update(tokens.sums(trainer))
            # Last, so that a GPU works on it while the next pack is laid out.
            (pack_loss * groups).backward()
        if (ranks := self.network.sequence_group) and ranks.rank:  # the group's first rank counts for it
            return {"tokens/trained": 0, "tokens/computed": 0, "loss": 0}, Counter(), 0
        trained = sum(len(row.positions) for pack in own for row in pack.rows)
        return {"tokens/trained": trained, "tokens/computed": _tokens(own), "loss": loss}, sums, widest_gap

    @torch.no_grad()
    def _reference_logprobs(self, pack: Pack) -> Tensor | None:
        if not self._job.trainer.kl:
            return None
        if self._reference:
            return self._scored(*self._reference, pack)
        with self.trl.model.disable_adapter():
            return self._scored(self._spread, self.network, pack)

    def _scored(self, spread: Spread, network: Network, pack: Pack) -> Tensor:
        return spread.run(lambda: pack_logprobs(network, pack, self._job.temperature))[0]

    def _update(self) -> dict[str, float]:
        schedule = self.trl.lr_scheduler
        optimizer = self.trl.optimizer
        limit = self._job.trainer.max_grad_norm
        gradients = [p.grad for p in self._trained.values() if p.grad is not None]
        norm = weights.whole(torch.nn.utils.get_total_norm(gradients, foreach=True))
        finite = math.isfinite(norm)
        metrics = {"lr": schedule.get_last_lr()[0], "grad_norm": norm.item(), "non_finite_gradient": float(not finite)}
        if not finite:
            optimizer.zero_grad()
        elif 0 < limit < norm:
            torch._foreach_mul_(gradients, limit / (norm.item() + 1e-6))
        if self.network.activations.tokens:
            metrics["tokens/reused"] = self.network.activations.reused_tokens
        self.network.activations.follow({})  # they belong to these weights
        optimizer.step()  # it passes over parameters that have no gradient
        schedule.step()
        optimizer.zero_grad()
        if self.network.device.type == "cuda":
            metrics["memory/gpu_peak_gb"] = max(team.share(torch.cuda.max_memory_allocated())) / 1e9
        return metrics

    @torch.no_grad()
    def _logprobs(self, *parts: list[Row]) -> list[list[float]]:
        found = {}
        for pack in self._in_step(self.packs(*parts)):
            logprobs = self._scored(self._spread, self.network, pack)
            for row, own in zip(pack.rows, logprobs.split([len(r.positions) for r in pack.rows]), strict=True):
                found[id(row)] = own.tolist()
        return [found[id(row)] for part in parts for row in part]

    def _published(self, on_meta: bool = False) -> Iterator[tuple[str, Tensor]]:
        """One at a time, so that a sharded model is never whole on a GPU."""
        for name, parameter in self._trained.items():
            if on_meta:
                yield name, torch.empty(parameter.shape, dtype=self._sent_as, device="meta")
            else:
                yield name, weights.whole(parameter.detach().to(self._sent_as))

    def _for_vllm(self, on_meta: bool = False) -> Iterator[tuple[str, Tensor]]:
        """With the stored buffers, as vLLM loads each layer anew."""
        model = self.trl.model
        return export.renamed(model, chain(self._published(on_meta), export.buffers(model).items()))


def _tokens(packs: list[Pack]) -> float:
    return sum(pack.tokens for pack in packs)


def _over_ranks(totals: dict[str, float], sums: Counter[str], widest_gap: float) -> dict[str, float]:
    """The team's totals, and its means over trained tokens."""
    all_totals, all_sums, gaps = zip(*team.share((totals, sums, widest_gap)), strict=True)
    metrics = {name: sum(own[name] for own in all_totals) for name in totals}
    if not (trained := metrics["tokens/trained"]):
        return metrics | {"clip_fraction": 0.0}
    means = {name: sum(own[name] for own in all_sums) / trained for names in all_sums for name in names}
    return metrics | means | ({"logprob_gap/max": max(gaps)} if "logprob_gap/mean" in means else {})
