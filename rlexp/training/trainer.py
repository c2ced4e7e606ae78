"""The `trainer` config group. Each preset in conf/trainer is a few of these options."""

import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rlexp.config.code import is_code
from rlexp.core.options import MAX_EPISODES, Derived, Options
from rlexp.core.records import POLICY
from rlexp.training.advantages import BASELINES, PRPO, Scale, Std
from rlexp.training.trl_options import check_trl_options

Normaliser = Literal["token_mean", "rollout_mean", "turn_mean", "rollout_sum", "row_mean", "row_sum", "constant"]
Schedule = Literal[
    "linear", "cosine", "constant", "cosine_with_min_lr", "cosine_with_restarts", "polynomial", "inverse_sqrt",
    "warmup_stable_decay",
]  # fmt: skip
if TYPE_CHECKING:
    from rlexp.rollout.source_spec import SourceSpec


def groups_for(tasks_per_step: int, adaptive: bool) -> int:
    """The most. A group that ends early would now and then have had signal, and further tasks make up for that."""
    return tasks_per_step + adaptive * tasks_per_step // 4


class Trainer(Options):
    """Policy-gradient training. The loss is by default that of TRL's GRPO."""

    steps: Annotated[PositiveInt, Derived] = 100
    """Batches that the run samples and trains on."""
    epochs: PositiveFloat | None = None
    """Passes over the training tasks, from which `steps` is derived unless it is given."""
    warm_start: Annotated[NonNegativeInt, Derived] = 0
    """Supervised steps on the tasks' demonstrations before RL. `auto` takes them if the pilot finds little signal."""
    tasks_per_step: Annotated[PositiveInt, Derived] = 4
    """Groups that a step consumes. With `adaptive`, it takes up to a quarter more."""
    group_size: PositiveInt = 8
    """Episodes of each task."""
    updates_per_step: PositiveInt = 1
    """Parts that a step's batch is cut into, each with an update of its own."""
    passes: int = Field(default=1, gt=0, le=1000)
    """Times that a step goes over its batch."""
    refills: int = Field(default=0, ge=0, le=1000)
    """Times that a step may replace its groups whose rewards are all equal with fresh ones."""
    adaptive: bool = False
    """End a group early if the rest would probably earn the same, and retry tasks that had a rare success."""

    max_staleness: NonNegativeInt = 0
    """Steps by which a group's oldest token may lag the weights. Above 0, sampling and scoring overlap the update."""
    max_stale_share: float = Field(0.01, ge=0, le=1)
    """The share of groups that may be dropped for being slow. Past it, a step waits for them. 1 never waits."""
    importance_cap: NonNegativeFloat = 2
    """With staleness or vLLM, each token counts by its learner-to-sampler ratio, up to this. 0 switches that off."""

    lr: Annotated[NonNegativeFloat, Derived] = 1e-6
    """AdamW's highest learning rate."""
    schedule: Schedule = "linear"
    """How the learning rate falls over the run, if it does."""
    warmup_steps: NonNegativeFloat = 0
    """Steps over which it first rises from 0. Below 1, a share of all steps."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's, on all but biases and norms."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is clipped to this norm. 0 leaves it alone."""

    advantage: str = "grpo"
    """The estimator: grpo, dr_grpo, rloo, reinforce, reinforce_pp, prpo, or your FILE.py:NAME."""
    advantage_scale: Scale = "auto"
    """Divide advantages by the spread of the group's rewards, or the batch's. `auto` is the estimator's own way."""
    advantage_std: Std = "trl"
    """That spread: the sample standard deviation plus 1e-4 as in TRL, or the sample's or population's plus 1e-6."""
    advantage_clip: NonNegativeFloat = 0
    """Advantages are kept within ± this. 0 switches that off."""
    credit: Literal["episode", "discounted", "gigpo"] = "episode"
    """Whether each turn gets its episode's advantage, its discounted return, or GiGPO's step term as well."""
    discount: float = Field(0.95, ge=0, le=1)
    """For each turn, with per-step credit."""
    step_weight: NonNegativeFloat = 1.0
    """Of GiGPO's step term."""
    filter: str = "none"
    """Your FILE.py:NAME, which chooses the groups or episodes to train on."""
    loss: str = "ppo"
    """Each token's loss: ppo, gspo, cispo, or your FILE.py:NAME."""
    normaliser: Normaliser = "token_mean"
    """How the loss is shared among tokens."""
    clip_low: float = Field(0.2, ge=0, le=1)
    """The ratio is clipped at 1 - this."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped at 1 + this."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL to the starting model."""
    entropy_bonus: NonNegativeFloat = 0.0
    """Weight of a reward for each trained token's entropy."""
    distill_weight: NonNegativeFloat = 1.0
    """Weight of the KL to a teacher: that of `trainer=distill`, or one whose logprobs an environment sends."""
    mask_truncated: bool = False
    """Leave episodes that hit a limit out of the loss and its denominator. They stay in the baseline."""
    shuffle_rewards: bool = False
    """Deal each group's rewards at random before training on them, as `control=true` does in its second run."""
    roles: list[str] = Field([POLICY], min_length=1)
    """The roles whose tokens enter the loss."""

    lora_rank: int = Field(default=0, ge=0, le=4096)
    """0 trains all weights; more trains LoRA adapters."""
    lora_alpha: PositiveFloat | None = None
    """By default, twice the rank."""
    lora_targets: list[str] = []
    """The layers that get adapters, as in [q_proj,v_proj]. By default, every linear one and every expert, but not the
    head or a tower."""
    qlora: bool = False
    """With LoRA, hold the frozen linear layers in 4 bits (NF4). It needs the `qlora` extra."""
    gradient_checkpointing: Annotated[bool, Derived] = False
    """Compute each layer again in the backward pass, to save memory."""
    packing: Literal["auto", "tree", "flat"] = "auto"
    """Whether rows share their prefixes in the update. The gradient is the same."""
    pack_tokens: Annotated[PositiveInt, Derived] = 1024
    """Tokens in one forward and backward pass. A longer row gets a pass to itself."""
    no_signal_patience: PositiveInt = 20
    """Stop after this many steps in a row with nothing to learn from."""
    trl: dict[str, Any] = {}
    """Further options of TRL's GRPOConfig. One that would have no effect is refused."""

    BUILT_IN: ClassVar[dict[str, tuple[str, ...]]] = {
        "advantage": (*BASELINES, PRPO),
        "filter": ("none",),
        "loss": ("ppo", "gspo", "cispo"),
    }

    # Whether it learns from demonstrations, and samples only to evaluate.
    is_supervised: ClassVar[bool] = False
    # Whether `models.teacher` grades each token, which gives every group signal.
    has_teacher: ClassVar[bool] = False

    def source_for(self, spec: "SourceSpec") -> "SourceSpec":
        """Where its groups of this environment come from."""
        return spec

    @property
    def updates(self) -> int:
        """In each step."""
        return self.updates_per_step * self.passes

    @property
    def groups_per_step(self) -> int:
        return groups_for(self.tasks_per_step, self.adaptive)

    @property
    def reward_weight(self) -> float:
        return 1.0

    @property
    def optimizer_bytes(self) -> int:
        """About what the optimizer keeps for each trained weight."""
        name = self.trl.get("optim", "adamw")
        return 0 if name in ("sgd", "adafactor") else 2 if name.endswith(("8bit", "4bit")) else 8

    @property
    def compares(self) -> bool:
        """Whether an episode is known to have an advantage only if its group's rewards differ."""
        return bool(self.reward_weight) and self.advantage not in ("reinforce", PRPO) and not is_code(self.advantage)

    @property
    def _learns_from_equal_rewards(self) -> str | None:
        """What does, if anything."""
        if self.has_teacher or self.is_supervised:
            return "a trainer with a teacher or demonstrations"
        if self.credit != "episode":
            return f"credit={self.credit}"
        return None if self.compares else f"advantage={self.advantage}"

    @property
    def warmup(self) -> int:
        """In steps."""
        return math.ceil(self.warmup_steps * (self.steps if self.warmup_steps < 1 else 1))

    @field_validator(*BUILT_IN, mode="before")
    @classmethod
    def _built_in_or_code(cls, name: Any, info: ValidationInfo) -> Any:
        known = cls.BUILT_IN[str(info.field_name)]
        if (name := "none" if name is None else name) not in known and not is_code(name):
            preset = info.field_name == "loss" and name in ("grpo", "bnpo", "dr_grpo", "dapo")
            hint = ". That loss type of TRL's is ppo with a trainer.normaliser" if preset else ""
            raise ValueError(f"must be {', '.join(known)}, or FILE.py:NAME{hint}")
        return name

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _one_is_a_list(cls, names: Any) -> Any:
        return [] if names == "all-linear" else [names] if isinstance(names, str) else names

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.group_size == 1 and self.compares:
            raise ValueError(
                f"with group_size=1 every {self.advantage} advantage is 0, as an episode is compared with the "
                "rest of its group. Set trainer.group_size=2 or more, or use trainer=reinforce"
            )
        if self.refills and self.group_size == 1:
            raise ValueError("with group_size=1 a group's rewards never differ. Set trainer.refills=0")
        if self.refills and self.advantage == PRPO:
            raise ValueError("prpo learns from the groups that refills would replace. Set trainer.refills=0")
        if self.adaptive and (learner := self._learns_from_equal_rewards):
            raise ValueError(f"{learner} also learns from groups with equal rewards. Set trainer.adaptive=false")
        if self.adaptive and self.group_size < 4:
            raise ValueError("adaptive sampling needs larger groups. Set trainer.group_size=4 or more")
        if 0 < self.importance_cap < 1:
            raise ValueError("importance_cap below 1 would shrink every token's gradient. Set it to 0, or 1 or more")
        if (count := self.groups_per_step * self.group_size * (self.max_staleness + 1)) > MAX_EPISODES:
            raise ValueError(
                f"{count:,} episodes would be held at once, and the limit is {MAX_EPISODES:,}. "
                "Lower tasks_per_step, group_size or max_staleness"
            )
        if self.updates_per_step > self.tasks_per_step * self.group_size:
            raise ValueError("updates_per_step is above the episodes of a step. Lower it, or use trainer.passes")
        if (self.lora_alpha or self.lora_targets or self.qlora) and not self.lora_rank:
            raise ValueError("qlora, lora_alpha and lora_targets have no effect without LoRA. Set trainer.lora_rank=16")
        check_trl_options(self.trl, vars(self) | {"updates": self.updates})
        return self
