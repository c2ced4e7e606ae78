"""Linear layers through oneDNN, which beats torch's default BLAS on x86, most of all with few rows."""

import os
import platform
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

# oneDNN and torch each keep the kernels of 1,024 shapes, and every new number of tokens brings several.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")
# The default BLAS is Intel's own, and on Intel's processors it has the faster backward pass. The GPU check
# also runs on older releases of torch, which cannot name the processor.
INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
# Without AVX-512, oneDNN loses more by transposing a weight for the backward pass than it gains.
WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
# It is also a fifth slower than the default BLAS from so many rows on, unless the weight is packed.
MANY_ROWS = 256
# With AVX-512, from so many outputs on, as in a head, the default BLAS takes twice as long for a weight's gradient.
MANY_OUTPUTS = 16_384


def has_bf16() -> bool:
    """Whether the processor multiplies in it."""
    found = torch.cpu.get_capabilities()
    return any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


class FastLinears:
    def __init__(self, model: nn.Module, wanted: bool) -> None:
        usable = wanted and platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        self._modules = [module for module in model.modules() if usable and type(module) is nn.Linear]
        self._packed: dict[nn.Module, Tensor] = {}
        for module in self._modules:
            module.forward = partial(self._forward, module)  # type: ignore[method-assign]

    def pack(self) -> None:
        """Copies the weights into the layout that decodes fastest. `unpack` must come before they change."""
        self._packed = {module: torch.ops.mkldnn._reorder_linear_weight(module.weight, 32) for module in self._modules}

    def unpack(self) -> None:
        self._packed = {}

    def _forward(self, module: nn.Module, x: Tensor) -> Tensor:
        weight = cast(Tensor, module.weight)
        bias = cast(Tensor | None, module.bias)
        if torch.is_grad_enabled():
            return _Linear.apply(x, weight, bias)
        return _product(x, self._packed.get(module, weight) if x.numel() else weight, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.shape[:-1].numel()  # an expert may be given no token
    if not rows or (rows >= MANY_ROWS and not WIDE and not weight.is_mkldnn):
        return nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradients[0].reshape(-1, weight.size(0))
        x_rows = x.reshape(-1, weight.size(1))
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            _matmul(rows, weight, one_dnn=WIDE).view(x.shape) if for_x else None,
            _matmul(rows.T, x_rows, one_dnn=WIDE and weight.size(0) >= MANY_OUTPUTS) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def _matmul(a: Tensor, b: Tensor, one_dnn: bool) -> Tensor:
    return _product(a, b.T, None) if one_dnn and not INTEL else a @ b
