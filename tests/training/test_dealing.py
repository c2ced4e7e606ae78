"""How busy FSDP's ranks are, in a simulation that counts each pass's operations."""

import random
from itertools import zip_longest

import pytest

from rlexp.core.records import Row
from rlexp.models.packing import tree_packs
from rlexp.models.varlen import KEYS_PER_TOKEN
from rlexp.plan.compose import compose
from rlexp.training.dealing import in_rounds

# An update's ranks, prompts and rows of each, the tokens of a prompt and the limit, and the model's sizes.
RECIPES = {
    "deepscaler 8k": (8, 64, 8, 150, 8192, (1.8e9, 28, 1536)),
    "deepscaler 24k": (8, 64, 16, 150, 24576, (1.8e9, 28, 1536)),
    "deepcoder 16k": (32, 64, 8, 600, 16384, (14.8e9, 48, 5120)),
    "deepcoder 32k": (32, 64, 8, 600, 32768, (14.8e9, 48, 5120)),
    "loop_agent": (8, 32 * 3, 8, 1000, 2048, (7.6e9, 28, 3584)),
    "memory_agent": (32, 8 * 16 * 6, 1, 6000, 1024, (7.6e9, 28, 3584)),
    "expert_router": (8, 16, 8, 1000, 8768, (8.2e9, 36, 4096)),
    "deepswe": (64, 8, 8, 2000, 32768, (32.8e9, 64, 5120)),
}
BUDGET = 16384


def sampled_rows(prompts, group, prompt_tokens, limit, seed):
    """Replies are log-normal around 40% of the limit, and those of a hard task are all long."""
    rng = random.Random(seed)
    rows = []
    for number in range(prompts):
        prompt = [number] * int(prompt_tokens * rng.uniform(0.5, 1.5))
        hardness = rng.lognormvariate(0, 0.4)
        for place in range(group):
            ids = prompt + [-1 - place] * min(limit, 1 + int(0.4 * limit * hardness * rng.lognormvariate(0, 0.4)))
            rows.append(Row(ids=ids, positions=[len(ids) - 1]))
    return rows


def operations(pack, parameters, layers, hidden):
    attended = sum(branch.depths.sum() for branch in pack.branches)
    return 2 * parameters * pack.tokens + 4 * layers * hidden * float(attended)


@pytest.mark.parametrize("recipe", RECIPES)
def test_ranks_are_busy_nine_tenths_of_the_time(recipe):
    ranks, *lengths, sizes = RECIPES[recipe]
    together = compose([f"experiment={recipe.split()[0]}"])["backend"].get("sequence_parallel", 1)
    ranks //= together
    budget = BUDGET * together
    for seed in range(5 if together > 1 else 1):  # few rows vary more
        rows = sampled_rows(*lengths, seed)
        shares = in_rounds(rows, ranks, budget)
        assert sorted(id(row) for parts in shares for part in parts for row in part) == sorted(map(id, rows))
        costs = [
            [operations(pack, *sizes) for part in parts for pack in tree_packs(part, budget, KEYS_PER_TOKEN)]
            for parts in shares
        ]
        elapsed = sum(map(max, zip_longest(*costs, fillvalue=0)))
        busy = sum(map(sum, costs)) / ranks / elapsed
        print(recipe, busy)
        assert busy >= 0.9
