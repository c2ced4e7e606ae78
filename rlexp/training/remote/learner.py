"""The learner of a remote back end. It keeps the schedule and the metrics, and its service does the arithmetic."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from rlexp.core import files
from rlexp.core.errors import Fatal, Misconfigured
from rlexp.core.models import Learner, Weights
from rlexp.core.records import Row
from rlexp.models.chat import load_tokenizer
from rlexp.training.backend import Job
from rlexp.training.remote import losses
from rlexp.training.remote.service import STATE, Published, Service

NOT_FINITE = "An update was not finite, and may have spoilt the weights. Lower trainer.lr in a new run."
PROBE = Row(ids=[5, 6, 7], positions=[2])


class RemoteLearner(Learner):
    def __init__(self, service: Service, job: Job, overlaps: bool) -> None:
        self._service = service
        self._job = job
        self._overlaps = overlaps
        self._updates = 0
        self._opened = False
        self._context = None

    async def _open(self, saved: dict[str, Any] | None = None) -> None:
        """As late as can be, since a service may take a checkpoint only at its start."""
        if not self._opened:
            self._context = (await self._service.call("open", saved) or {}).get("context")
            self._opened = True

    async def step(self, rows: list[Row]) -> dict[str, float]:
        lr = losses.lr_at(self._job.trainer, self._updates)
        self._updates += 1
        metrics = {"lr": lr, "non_finite_gradient": 0.0}
        if not rows:
            return metrics | losses.measure([], [], self._job) | {"clip_fraction": 0.0}
        await self._open()
        by_loss: dict[losses.Loss, list[tuple[Row, dict[str, Any]]]] = defaultdict(list)
        for row in rows:
            self._check(row)
            loss, plain = losses.for_service(row, self._job)
            by_loss[loss].append((row, plain))
        batches = [
            {"loss": kind, "low": low, "high": high, "rows": [plain for _, plain in own]}
            for (kind, low, high), own in by_loss.items()
        ]
        done = await self._service.call("step", batches, lr)
        rows = [row for own in by_loss.values() for row, _ in own]
        metrics |= losses.measure(rows, _checked(rows, done["logprobs"]), self._job)
        metrics |= {"grad_norm": done["grad_norm"]} if done.get("grad_norm") is not None else {}
        if not all(map(math.isfinite, metrics.values())):  # a service cannot be told to skip an update
            raise Fatal(NOT_FINITE)
        return metrics

    def _check(self, row: Row) -> None:
        if row.top or row.temperature not in (None, self._job.temperature):
            cause = "a teacher's likeliest tokens" if row.top else f"a temperature of its own, {row.temperature}"
            raise Misconfigured(f"An episode came with {cause}, which this back end cannot use. Use backend=trl.")

    async def logprobs(self, rows: list[Row]) -> list[list[float]]:
        await self._open()
        plain = [{"ids": row.ids, "positions": row.positions} for row in rows]
        return _checked(rows, await self._service.call("logprobs", plain))

    async def publish(self, version: int) -> Weights:
        await self._open()
        await self._service.call("publish", version)
        handle = Published(self._service, self._context, self._overlaps)
        return Weights(version=version, model=self._job.model, source=None, handle=handle)

    async def save(self, folder: Path) -> None:
        # Not every service reports the gradient's norm, and this checkpoint may replace the last good one.
        if not math.isfinite((await self.logprobs([PROBE]))[0][0]):
            raise Fatal(NOT_FINITE)
        state = await self._service.call("save", str(folder.absolute()))
        files.write_json(folder / STATE, {"updates": self._updates, "state": state})

    async def load(self, folder: Path) -> None:
        assert not self._opened, "a checkpoint comes first"
        self._updates = self._job.updates_done or files.read_json(folder / STATE)["updates"]
        await self._open(saved_in(folder))

    async def forget(self, folder: Path) -> None:
        if (folder / STATE).is_file():
            await self._service.call("forget", saved_in(folder))

    async def export(self, folder: Path, checkpoint: Path | None = None) -> None:
        if not checkpoint:
            await self._open()
        await self._service.call("export", str(folder.absolute()), checkpoint and saved_in(checkpoint))
        load_tokenizer(self._job.model).save_pretrained(folder)

    async def close(self) -> None:
        await self._service.close()


def saved_in(checkpoint: Path) -> dict[str, Any]:
    return {"folder": str(checkpoint.absolute()), "state": files.read_json(checkpoint / STATE)["state"]}


def _checked(rows: list[Row], logprobs: list[list[float]]) -> list[list[float]]:
    if list(map(len, logprobs)) != [len(row.positions) for row in rows]:
        raise Fatal("The back end did not give one logprob for each trained token.")
    return logprobs
