"""A worker extension that reads the adapter out of vLLM's own buffers."""

from contextlib import suppress

from rlexp_vllm import Worker as Plain
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

_check = FusedMoEConfig.__post_init__


def _also_without_a_gate(config):
    """A CPU cannot run such experts, but it can load them."""
    with suppress(NotImplementedError):
        _check(config)


FusedMoEConfig.__post_init__ = _also_without_a_gate
TritonExperts._supports_current_device = staticmethod(lambda: True)


class Worker(Plain):
    def squared_experts(self):
        weights = self.model_runner.get_model().named_parameters()
        return [weight.double().square().sum().item() for name, weight in weights if ".experts." in name]

    def squared_deltas(self):
        """The sum of the squares of all that the adapter adds: to experts, and to the other weights."""
        sums = {"experts": 0.0, "others": 0.0}
        for module in self.model_runner.get_model().modules():
            for prefix in ("", "w13_", "w2_"):
                stacks = (getattr(module, f"{prefix}lora_{side}_stacked", ()) for side in "ab")
                for a, b in zip(*stacks, strict=True):
                    if a.dim() == 4:  # an embedding's has three
                        sums["experts" if prefix else "others"] += (b[0].float() @ a[0].float()).square().sum().item()
        return sums
