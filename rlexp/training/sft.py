"""`trainer=sft`: the same loop, with demonstrations in the place of sampled episodes."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from rlexp.core.options import Derived
from rlexp.rollout.demonstrator import DemonstrationSpec
from rlexp.rollout.source_spec import SourceSpec
from rlexp.training.trainer import Trainer

# The options that still mean something without rewards or sampling.
KEPT = (
    "data", "steps", "tasks_per_step", "updates_per_step", "passes", "lr", "schedule", "warmup_steps", "weight_decay",
    "max_grad_norm", "normaliser", "kl", "entropy_bonus", "lora_rank", "lora_alpha", "lora_targets",
    "gradient_checkpointing", "packing", "pack_tokens", "no_signal_patience", "trl", "roles", "epochs",
)  # fmt: skip


class Sft(Trainer):
    """Cross-entropy on demonstrations. The environment supplies the held-out evaluation."""

    data: str | None = None
    """Rows of `prompt` and `completion`, or of `messages`. By default the environment's own rows or solutions."""
    tasks_per_step: Annotated[PositiveInt, Derived] = 16
    """Demonstrations that a step consumes."""
    lr: Annotated[NonNegativeFloat, Derived] = 2e-5
    """AdamW's highest learning rate."""
    group_size: PositiveInt = 1
    advantage: str = "reinforce"
    loss: Literal["sft"] = "sft"

    BUILT_IN: ClassVar[dict[str, tuple[str, ...]]] = Trainer.BUILT_IN | {"loss": ("sft",)}
    is_supervised: ClassVar[bool] = True

    def source_for(self, spec: SourceSpec) -> SourceSpec:
        return DemonstrationSpec(**vars(spec), data=self.data)

    @model_validator(mode="after")
    def _has_no_idle_option(self) -> Self:
        changed: dict[str, Any] = self.model_dump(exclude_defaults=True)
        if idle := [name for name in changed if name not in KEPT]:
            raise ValueError(f"{idle[0]} has no effect with trainer=sft. Leave it out")
        return self
