"""The only file that knows TRL's and transformers' private names. The gradient test guards them."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from rlexp.config.code import is_code
from rlexp.core.errors import UserError, describe, shorten
from rlexp.core.imports import deferred
from rlexp.models.chat import load_tokenizer
from rlexp.training import custom
from rlexp.training.backend import Job
from rlexp.training.lora import lora_config
from rlexp.training.tokens import Tokens
from rlexp.training.trl_options import Passed

# These two take longer to import than TRL itself, which would not use them here.
with warnings.catch_warnings(), deferred("bitsandbytes", "mlflow"):
    warnings.filterwarnings("ignore", "TRL currently supports vLLM")  # rlexp does not use TRL's way to vLLM
    from trl import GRPOConfig, GRPOTrainer

# Stands in for the accelerator in TRL's loss, whose metrics would otherwise need equal rows on every rank.
_ALONE = SimpleNamespace(num_processes=1, gather=lambda values: values, reduce=lambda values, **_: values)


class _Unplaced(GRPOConfig):
    """The model is loaded straight onto its device, or holds only stand-ins until it is sharded."""

    place_model_on_device = False


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(
            f"TRL refused the settings: {shorten(describe(error), 400)}\n"
            "Check trainer.trl, trainer.schedule and trainer.lora_targets."
        ) from error


class RowTrainer(GRPOTrainer):
    """TRL's model set-up, optimizer and loss, on rows. `train()` is never called: rlexp owns the loop."""

    def __init__(self, model: Any, start: str, job: Job, gpu: bool) -> None:
        self.start = start
        self._settings = job.trainer
        self._scored: tuple[Tensor, Tensor] | None = None
        torch.manual_seed(job.seed)  # every rank starts with the same adapters
        with _refusals(), tempfile.TemporaryDirectory() as unused:
            arguments = _arguments(job, gpu, unused)
            arguments._n_gpu = min(1, arguments.n_gpu)  # the others are the sampler's, and TRL would refuse them
            super().__init__(
                model=model,
                args=arguments,
                processing_class=load_tokenizer(job.model),
                peft_config=lora_config(model, job.trainer),
                # The constructor insists on these two; neither is used.
                reward_funcs=lambda **_: None,
                train_dataset=Dataset.from_dict({"prompt": [""]}),
            )
        self.current_gradient_accumulation_steps = 1
        self.beta = job.trainer.kl  # only now, or TRL would load a reference model, and whole on each rank
        for parameter in self.model.parameters():
            if parameter.requires_grad:  # TRL keeps the adapters of a quantized model in bf16
                parameter.data = parameter.data.float()

    def in_optimizer_order(self, names: list[str]) -> list[str]:
        """Those with weight decay come first. A name that the model lacks is an adapter's, which has it."""
        undecayed = {name for name, _ in self.model.named_parameters()} - {*self.get_decay_parameter_names(self.model)}
        return sorted(names, key=undecayed.__contains__)

    def add_optimizer(self) -> None:
        """Once the parameters are where they stay."""
        with _refusals():
            self.create_optimizer_and_scheduler(self.args.max_steps)

    def allocate_moments(self) -> None:
        """As AdamW's first step would. By then they would take, and cut up, the memory that activations need again."""
        optimizer = self.optimizer
        if type(optimizer) is not torch.optim.AdamW:
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = {"step": torch.zeros(()), **moments}

    def follow_schedule(self, updates: int) -> None:
        """Sets the rate to that after so many updates."""
        schedule = self.lr_scheduler
        schedule.last_epoch = updates
        pairs = zip(schedule.base_lrs, schedule.lr_lambdas, strict=True)
        schedule._last_lr = [base * factor(schedule.last_epoch) for base, factor in pairs]
        for group, rate in zip(self.optimizer.param_groups, schedule._last_lr, strict=True):
            group["lr"] = rate

    def token_loss(self, tokens: Tokens) -> Tensor:
        """Σ weight × each token's loss."""
        settings = self._settings
        if is_code(settings.loss) or settings.loss == "sft":  # TRL still supplies the KL term
            own = self._users_loss(tokens) if is_code(settings.loss) else -(tokens.weights * tokens.logprobs).sum()
            loss = own + self._trls_loss(tokens, torch.zeros_like(tokens.advantages))
        else:
            loss = self._trls_loss(tokens, tokens.advantages * tokens.importance)  # each is linear in a positive factor
        if tokens.teacher_kl is not None:
            loss = loss + settings.distill_weight * (tokens.weights * tokens.teacher_kl).sum()
        # TRL's own bonus is a mean over each pack, so it would depend on how rows are packed.
        return loss - settings.entropy_bonus * (tokens.weights * tokens.entropies).sum()

    def _users_loss(self, tokens: Tokens) -> Tensor:
        settings = self._settings
        offered = {name: getattr(tokens, name) for name in custom.OFFERED["loss"] if hasattr(tokens, name)}
        losses = custom.call("loss", settings.loss, **offered, clip_low=settings.clip_low, clip_high=settings.clip_high)
        if not isinstance(losses, Tensor) or losses.shape != tokens.weights.shape or not losses.requires_grad:
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else shorten(repr(losses))
            raise UserError(
                f"trainer.loss={settings.loss} returned {found}. Return a tensor with a gradient, and a loss for "
                f"each token: the shape of logprobs, {tuple(tokens.weights.shape)}. rlexp weights and sums it."
            )
        return (tokens.weights * tokens.importance * losses.where(tokens.mask, 0)).sum()

    def _trls_loss(self, tokens: Tokens, advantages: Tensor) -> Tensor:
        # The dapo and cispo losses are Σ mask × loss / items, so a float mask and one item give a weighted sum.
        # TRL raises a mask's sum to 1 when it averages over a row, so no weight may be below that.
        least = tokens.weights[tokens.mask].min()
        ids = torch.zeros_like(tokens.weights, dtype=torch.long)  # only their shape is read
        inputs = {
            "prompt_ids": ids[:, :0],
            "prompt_mask": ids[:, :0],
            "completion_ids": ids,
            "completion_mask": tokens.mask.long(),
            "tool_mask": tokens.weights / least,
            "num_items_in_batch": least.new_ones(()),
            "advantages": advantages,
            "old_per_token_logps": tokens.old_logprobs,
            "sampling_per_token_logps": tokens.sampled_logprobs if tokens.cap else tokens.old_logprobs,
            "ref_per_token_logps": tokens.reference,
        }
        self._scored = tokens.logprobs, tokens.entropies.detach()
        accelerator: Any = self.accelerator
        self.accelerator: Any = _ALONE
        try:
            return self._compute_loss(self.model, inputs) * least
        finally:
            self._scored = None
            self.accelerator = accelerator
            for metrics in self._metrics.values():  # TRL would keep them for a log that never comes
                metrics.clear()

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor, None]:
        assert self._scored
        return *self._scored, None


def _arguments(job: Job, gpu: bool, output_dir: str) -> GRPOConfig:
    trainer = job.trainer
    passed = Passed(**trainer.trl).model_dump(exclude_unset=True, exclude={"model_init_kwargs"})
    return _Unplaced(
        output_dir=output_dir,
        seed=job.seed,
        use_cpu=not gpu,
        bf16=False,  # `Network` casts, for the sampler too
        report_to="none",
        max_steps=trainer.steps * trainer.updates,
        learning_rate=trainer.lr,
        lr_scheduler_type="constant_with_warmup" if trainer.schedule == "constant" else trainer.schedule,
        warmup_steps=trainer.warmup * trainer.updates,
        weight_decay=trainer.weight_decay,
        temperature=job.temperature,
        beta=0,
        epsilon=trainer.clip_low,
        epsilon_high=trainer.clip_high + (trainer.loss == "cispo"),  # for CISPO, TRL takes the cap itself
        loss_type="cispo" if trainer.loss == "cispo" else "dapo",
        importance_sampling_level="sequence" if trainer.loss == "gspo" else "token",
        gradient_accumulation_steps=1,
        activation_checkpointing=False,
        disable_dropout=True,
        router_aux_loss_coef=0.0,  # it would depend on how rows are packed
        ddp_find_unused_parameters=True,  # such as an expert that no token chose
        ddp_broadcast_buffers=False,  # ranks run different numbers of packs
        **passed,
    )
