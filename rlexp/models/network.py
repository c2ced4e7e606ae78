"""A transformers model as the sampler and the learner both run it: a body, then a head."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlexp.core.errors import UserError, describe
from rlexp.models import attention, cpu, varlen
from rlexp.models.attention import AttentionPlan, Branch, KeyValueStore
from rlexp.models.sequence_parallel import SequenceGroup, SplitPlan
from rlexp.models.varlen import VarlenPlan

_PROBE = [Branch(np.arange(4), [5, 6, 7, 8]), Branch(np.array([0, 1, 4, 5]), [9, 4])]


class Network:
    def __init__(self, model: Any, bf16: bool = False) -> None:
        self.model = model.eval()  # dropout would make the two sides disagree
        self.bf16 = bf16
        # The fast paths of a GPU. The learner switches each on once it has checked it.
        self.varlen = False
        self.fused_head = False
        self.compiled = False
        # The ranks that share each tree, if several do.
        self.sequence_group: SequenceGroup | None = None
        self.config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.head = model.get_output_embeddings()
        self.logit_scale = (getattr(self.config, "logit_scale", None) or 1) / getattr(self.config, "logits_scaling", 1)
        self.logit_cap = getattr(self.config, "final_logit_softcapping", None) or None
        self.linears = cpu.FastLinears(model, wanted=self.device.type == "cpu" and not bf16)
        self._check_head()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def flat(self, ids: Tensor, **options: Any) -> Any:
        """The body's output for a plain batch."""
        with self.autocast():
            return self.model.base_model(input_ids=ids, **{"use_cache": False} | options)

    def tree(self, branches: list[Branch], store: KeyValueStore | None = None) -> Tensor:
        """The last hidden state of each new token, in order. Of a tree that ranks share, this rank's slice."""
        if self.varlen and not store:
            dtype = torch.bfloat16 if self.bf16 else torch.float32
            return self._planned(branches, VarlenPlan(branches, self.device, dtype))
        return self._planned(branches, AttentionPlan(branches, self.device, store))

    def _planned(self, branches: list[Branch], plan: AttentionPlan | VarlenPlan) -> Tensor:
        ids = torch.tensor([token for branch in branches for token in branch.tokens], device=self.device)
        positions = torch.as_tensor(np.concatenate([branch.depths for branch in branches]), device=self.device)
        attends: AttentionPlan | VarlenPlan | SplitPlan = plan
        if ranks := self.sequence_group:
            attends = SplitPlan(plan, ranks, len(ids))
            ids = ranks.own(ids)
            positions = ranks.own(positions)
        no_mask = torch.empty(0, 0, 0, 0, device=self.device)  # transformers leaves a 4-D mask alone
        output = self.flat(ids[None], position_ids=positions[None], attention_mask=no_mask, tree_plan=attends)
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            logits = self.head(hidden).float()
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if cap := self.logit_cap:
            logits = torch.tanh(logits / cap) * cap
        return logits

    @torch.no_grad()
    def _check_head(self) -> None:
        ids = torch.tensor([[5, 6, 7]], device=self.device)
        with self.autocast():
            expected = self.model(input_ids=ids, use_cache=False).logits
        if not self._agree(self.logits(self.flat(ids).last_hidden_state), expected):
            raise UserError(
                f"The {self.config.model_type} architecture changes its logits in a way that rlexp does not "
                "reproduce, so training would be wrong. Choose another model.name."
            )

    @cached_property
    def tree_obstacle(self) -> str | None:
        """Why this model cannot take a prefix tree in blocks, as the sampler and a CPU run it. None if it can."""
        return self._obstacle(takes_windows=False) or self._try_tree(AttentionPlan(_PROBE, self.device, None))

    @cached_property
    def varlen_obstacle(self) -> str | None:
        """The same for the variable-length kernel. A model that supports FlashAttention tells it of its windows."""
        plan = AttentionPlan(_PROBE, self.device, None)  # in blocks, so that a faulty kernel is no reason to go without
        if obstacle := self._obstacle(self.model._supports_flash_attn) or self._try_tree(plan):
            return obstacle
        return None if all(varlen.takes(*sizes) for sizes in plan.head_sizes) else "the kernel lacks its size of head"

    def _obstacle(self, takes_windows: bool) -> str | None:
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if other := kinds - {"full_attention", *(["sliding_attention"] if takes_windows else [])}:
            return f"it has {', '.join(sorted(other))} layers"
        if not kinds and not takes_windows and getattr(self.config, "sliding_window", None):
            return "it has a sliding window"
        if getattr(self.config, "attn_logit_softcapping", None):
            return "it caps its attention scores"
        if self.model.config._attn_implementation not in ("sdpa", attention.NAME):
            return "it has attention of its own"
        return None

    @torch.no_grad()
    def _try_tree(self, plan: AttentionPlan) -> str | None:
        """A config does not name every way in which tokens mix, so a small tree is tried against plain rows."""
        expected = self.flat(torch.tensor([[5, 6, 7, 8], [5, 6, 9, 4]], device=self.device)).last_hidden_state
        before = self.model.config._attn_implementation
        self.model.set_attn_implementation(attention.NAME)
        obstacle: str | None = "its output on a tree differs from its output on plain rows"
        try:
            if self._agree(self._planned(_PROBE, plan), torch.cat([expected[0], expected[1, 2:]])):
                obstacle = None
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            obstacle = f"it fails on a tree ({describe(error)})"
        if obstacle:
            self.model.set_attn_implementation(before)
        return obstacle

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        error = (found.float() - expected.float()).norm() / expected.float().norm()
        return bool(error < (5e-2 if self.bf16 else 1e-4))
