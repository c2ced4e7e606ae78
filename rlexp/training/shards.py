"""Loading for FSDP, so that no rank ever holds more of a model than its own share."""

import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook


def load_shards(load: Callable[[], Any], mesh: Any) -> Any:
    """transformers makes a model on `meta` first, and reads only a rank's rows of a parameter that is sharded there."""

    def shard(_: nn.Module, __: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or not parameter.is_meta or isinstance(parameter, DTensor):
            return None
        sharded = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
        return nn.Parameter(sharded, parameter.requires_grad)

    with register_module_parameter_registration_hook(cast(Any, shard)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "DTensor random operators")  # on `meta` they draw nothing
        return load()


class Shards:
    """Holds a model's shards while PEFT and FSDP wrap it, as both expect whole parameters."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [(module, name) for module in model.modules() for name, _ in module.named_parameters("", False)]
        self._shards = [getattr(module, name).detach() for module, name in self._places]
        # They take no memory. On `meta`, PEFT would put its adapters there too.
        self._replace(lambda old: torch.zeros((), dtype=old.dtype).expand(old.shape))

    def to_meta(self) -> None:
        self._replace(lambda old: torch.empty(old.shape, dtype=old.dtype, device="meta"))

    def put_back(self) -> None:
        """In place, since FSDP keeps track of its parameters."""
        for (module, name), shard in zip(self._places, self._shards, strict=True):
            if (parameter := getattr(module, name)).is_meta:  # a tied one comes twice
                torch.utils.swap_tensors(parameter, nn.Parameter(shard, parameter.requires_grad))
        self._shards.clear()

    def _replace(self, make: Callable[[Tensor], Tensor]) -> None:
        olds = [getattr(module, name) for module, name in self._places]
        news = {id(old): nn.Parameter(make(old), old.requires_grad) for old in olds}
        for (module, name), old in zip(self._places, olds, strict=True):
            setattr(module, name, news[id(old)])
