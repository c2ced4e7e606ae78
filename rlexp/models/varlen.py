"""Attention over a prefix tree on a GPU, in one call of FlashAttention's variable-length kernel.

Each branch is one sequence. Its queries are its new tokens, and its keys are those of its whole path. The kernel aligns
its causal mask at the end of both, so a query sees just its own ancestors, and nothing is padded.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rlexp.models.attention import Scores
from rlexp.models.tree import Branch

# Each branch has a copy of its path's keys. A pack may hold so many for each token of its budget.
KEYS_PER_TOKEN = 4


def takes(key_size: int, value_size: int) -> bool:
    """Whether the kernel is built for heads of these sizes."""
    return key_size == value_size and key_size <= 256 and key_size % 8 == 0


class VarlenPlan:
    """Slot i must be the i-th new token."""

    def __init__(self, branches: list[Branch], device: torch.device, dtype: torch.dtype) -> None:
        queries = [len(branch.tokens) for branch in branches]
        keys = [len(branch.path) for branch in branches]
        self.dtype = dtype
        self.paths = torch.as_tensor(np.concatenate([branch.path for branch in branches]), device=device)
        self.query_starts = torch.tensor([0, *accumulate(queries)], dtype=torch.int32, device=device)
        self.key_starts = torch.tensor([0, *accumulate(keys)], dtype=torch.int32, device=device)
        self.most_queries = max(queries)
        self.most_keys = max(keys)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """All three are (tokens, heads, size), and so is the result."""
        # In fp32, as the gradients of a key's copies are summed in its type.
        key = key.float().index_select(0, self.paths)
        value = value.float().index_select(0, self.paths)
        return flash(self, query.to(self.dtype), key.to(self.dtype), value.to(self.dtype), scores.scale, scores.window)


def flash(
    plan: VarlenPlan, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """The operator behind `torch.nn.attention.varlen`, whose own arguments change from release to release."""
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        plan.query_starts,
        plan.key_starts,
        plan.most_queries,
        plan.most_keys,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window and window - 1,
        window_size_right=window and 0,
    )[0]
