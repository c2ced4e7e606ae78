"""The logprobs of given tokens, from a model in this process that is not trained."""

import asyncio

import torch
from torch import Tensor

from rlexp.core.models import TokenScores
from rlexp.core.records import Row
from rlexp.models.compute import compute
from rlexp.models.logprobs import in_chunks, targets_of
from rlexp.models.network import Network
from rlexp.models.packing import Pack, flat_packs, tree_packs

PACK_TOKENS = 1024
Asked = tuple[Row, int]


class LocalScorer:
    """Requests that come together are scored together, so that they share their prompts."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._asked: list[Asked] = []
        self._batch: asyncio.Task[list[TokenScores]] | None = None

    async def score(self, ids: list[int], start: int, top_k: int) -> TokenScores:
        row = Row(ids=ids, positions=list(range(start, len(ids))))
        self._asked.append((row, top_k))
        place = len(self._asked) - 1
        self._batch = self._batch or asyncio.create_task(self._run())
        return (await asyncio.shield(self._batch))[place]

    async def _run(self) -> list[TokenScores]:
        seen = 0
        while seen != len(self._asked):
            seen = len(self._asked)
            await asyncio.sleep(0)
        asked = self._asked
        self._asked = []
        self._batch = None
        return await compute(lambda: self._score(asked), "the teacher's pass", "sampler.max_tokens or its size")

    @torch.no_grad()
    def _score(self, asked: list[Asked]) -> list[TokenScores]:
        rows = [row for row, _ in asked]
        widths = {id(row): top_k for row, top_k in asked}
        as_tree = self._network.device.type == "cpu" and not self._network.tree_obstacle
        found = {}
        for pack in (tree_packs if as_tree else flat_packs)(rows, PACK_TOKENS):
            sizes = [len(row.positions) for row in pack.rows]
            parts = (whole.split(sizes) for whole in self._read(pack, max(widths.values())))
            for row, own, values, ids in zip(pack.rows, *parts, strict=True):
                pairs = zip(ids[:, : widths[id(row)]].tolist(), values[:, : widths[id(row)]].tolist(), strict=True)
                found[id(row)] = TokenScores(own.tolist(), [dict(zip(*pair, strict=True)) for pair in pairs])
        return [found[id(row)] for row in rows]

    def _read(self, pack: Pack, top_k: int) -> list[Tensor]:
        targets = targets_of(self._network, pack)

        def read(logits: Tensor, rows: Tensor, own: Tensor) -> tuple[Tensor, ...]:
            logprobs = logits.log_softmax(-1)
            return logprobs[rows, targets[own]], *(part[rows] for part in logprobs.topk(top_k))

        return in_chunks(self._network, *pack.hidden(self._network), 1, read)
