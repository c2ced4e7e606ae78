"""The learner's fast paths on a GPU. None is used until it has matched the plain path on this model and device."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlexp.core.errors import Fault, describe, shorten
from rlexp.core.records import Row
from rlexp.models.auto import has_experts
from rlexp.models.compute import is_out_of_memory
from rlexp.models.logprobs import pack_logprobs
from rlexp.models.network import Network
from rlexp.models.packing import flat_packs, tree_packs
from rlexp.models.varlen import VarlenPlan
from rlexp.training.backend import TrlSettings
from rlexp.training.team import Spread
from rlexp.training.trainer import Trainer
from rlexp.training.weights import layers, trained

log = logging.getLogger(__name__)

# The mean difference of logprobs, and that of the gradient as a share. With SmolLM2-135M, rounding to bf16 alone
# changes the gradient by about 0.03.
LOGPROB_TOLERANCE = 0.15
GRADIENT_TOLERANCE = 0.3
# Of each tensor's gradient, so many numbers are compared.
COMPARED = 1 << 16
# Of each reply, so many logprobs are compared. It then repeats, and any kernel could predict it.
UNREPEATED = 24
# The compiler tunes its kernels for the first pack that it sees, so that one must not be tiny.
MOST_TOKENS = 4096
# Ordinary text, so that a trained model is checked on input like its own.
PROMPT = "A baker sells 14 loaves in the morning and 9 in the afternoon. Each costs 3 coins. What does she earn? "
REPLIES = (
    "She sells 14 + 9 = 23 loaves, and 23 times 3 is 69.",
    "The morning brings 42 coins and the afternoon brings 27, so by the end of the day she has earned 69 coins in all.",
    "We cannot know, unless we are told what the flour cost her, and whether any of the bread was left over.",
)


class FastPath(NamedTuple):
    # The switch on a `Network`.
    attribute: str
    name: str
    turned_off_by: str


VARLEN = FastPath("varlen", "Variable-length attention", "trainer.packing=flat")
FUSED_HEAD = FastPath("fused_head", "The fused head", "backend.fused_head=false")
COMPILED = FastPath("compiled", "The compiled layer", "backend.compile=false")


def suited(network: Network, backend: TrlSettings, trainer: Trainer, sharded: bool) -> list[FastPath]:
    """Those that the settings allow and the model can take."""
    paths = []
    if trainer.packing != "flat":
        if obstacle := network.varlen_obstacle:
            log.warning("This model trains on padded rows, which is slower, as %s.", obstacle)
        else:
            paths.append(VARLEN)
    if backend.fused_head and type(network.head) is nn.Linear:  # the kernel reads only its weight and bias
        paths.append(FUSED_HEAD)
    # Routing, scans and 4-bit layers do not compile as one graph, and under FSDP torch leaves out a graph's guards.
    is_one_graph = not (has_experts(network.config) or network.has_scans or trainer.qlora)
    if backend.compile and VARLEN in paths and is_one_graph and not sharded:
        paths.append(COMPILED)
    return paths


def compile_layers(network: Network) -> None:
    """The layers share one graph for packs of any size. The sampler's passes are too small to gain from it."""
    torch._dynamo.config.optimize_ddp = False  # gradients are averaged in a pass of their own

    def forward(plain: Callable[..., Any], compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not network.compiled or not isinstance(kwargs.get("tree_plan"), VarlenPlan):
            return plain(*args, **kwargs)
        if args and torch.is_grad_enabled():  # or the layer after a frozen embedding would need a graph of its own
            args[0].requires_grad_()
        return compiled(*args, **kwargs)

    # That fusion holds only for a range of sizes, so the layer would be compiled again for packs outside it.
    options: dict[str, Any] = {"triton.mix_order_reduction": False}
    for layer in layers(network.model.get_decoder(), "backend.compile=true"):
        layer.forward = partial(forward, layer.forward, torch.compile(layer.forward, dynamic=True, options=options))


def switch_on(
    paths: list[FastPath], network: Network, spread: Spread, encode: Callable[[str], list[int]], pack_tokens: int
) -> dict[str, tuple[float, float]]:
    """One after another, so that a difference names its cause. Returns each one's two differences."""
    prompt = encode(PROMPT)
    context = getattr(network.config, "max_position_embeddings", None) or MOST_TOKENS
    longest = min(context, max(2 * len(prompt), min(pack_tokens, MOST_TOKENS) // len(REPLIES)))
    rows = []
    for number, reply in enumerate(REPLIES):
        ids = (prompt + encode(reply) * longest)[: longest - 1 + number % 2]  # rows of two lengths
        rows.append(Row(ids=ids, positions=list(range(len(prompt), len(ids)))))
    differences = {}
    plain_logprobs, plain_gradient = _outcome(network, spread, rows)
    for path in paths:
        setattr(network, path.attribute, True)
        try:
            logprobs, gradient = _outcome(network, spread, rows)
        except Exception as error:  # compilers raise nearly anything
            if is_out_of_memory(error):
                raise
            raise Fault(
                f"{path.name} fails here: {shorten(describe(error), 300)}\nSet {path.turned_off_by}."
            ) from error
        gap = (logprobs - plain_logprobs).abs().mean().item()
        share = ((gradient - plain_gradient).norm() / plain_gradient.norm().clamp(min=1e-30)).item()
        if not (gap <= LOGPROB_TOLERANCE and share <= GRADIENT_TOLERANCE):  # so that NaN fails
            raise Fault(
                f"{path.name} disagrees with the plain computation here, by {gap:.2g} in logprobs and by {share:.0%} "
                f"in the gradient, so training would be wrong. Set {path.turned_off_by}."
            )
        differences[path.attribute] = (gap, share)
    return differences


def _outcome(network: Network, spread: Spread, rows: list[Row]) -> tuple[Tensor, Tensor]:
    """The rows' logprobs, and a sample of their gradient. It leaves no gradient behind."""
    (pack,) = (tree_packs if network.varlen else flat_packs)(rows, sys.maxsize)
    logprobs = spread.run(lambda: pack_logprobs(network, pack, 1)).logprobs
    if logprobs.requires_grad:  # a reference model has none
        logprobs.mean().backward()
    parts = logprobs.detach().split([len(row.positions) for row in pack.rows])
    by_row = dict(zip(map(id, pack.rows), parts, strict=True))
    samples = [logprobs.new_zeros(1)]
    for parameter in trained(network.model).values():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        own = (gradient.to_local() if isinstance(gradient, DTensor) else gradient).flatten()
        samples.append(own[:: len(own) // COMPARED | 1].float().clone())
        parameter.grad = None
    return torch.cat([by_row[id(row)][:UNREPEATED] for row in rows]), torch.cat(samples)
