"""A learner beside a real vLLM server, and whether the two agree."""

import asyncio
import uuid
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from builders import as_row, request

from rlexp.core.models import Model
from rlexp.models.settings import Site
from rlexp.runtime.local import LocalCluster
from rlexp.training.backend import Job
from rlexp.training.trainer import Trainer
from rlexp.training.trl_backend import Trl

PROMPT = list(range(3, 260))  # longer than a block of the prefix cache


@asynccontextmanager
async def pair(wide, settings, backend=None, **trainer):
    cluster = LocalCluster()
    job = Job(model=Model(name=wide), trainer=Trainer(lr=0.02, **trainer), temperature=0.7, seed=0)
    try:
        learner = await Trl(**{"precision": "fp32", "keep_freed_memory": False} | (backend or {})).open(job, cluster)
        sampler = await settings.open(
            await learner.publish(0), Site(cluster=cluster, folder=Path.cwd(), run_id=uuid.uuid4().hex)
        )
        try:
            yield learner, sampler
        finally:
            await sampler.close()
    finally:
        await cluster.close()


def asked(**options):
    return request(PROMPT, temperature=0.7, **options)


async def gap(learner, completion, start=0):
    (own,) = await learner.logprobs([as_row(asked(), completion)])
    return max(abs(a - b) for a, b in zip(own[start:], completion.logprobs[start:], strict=True))


async def assert_follows_a_large_update(learner, sampler, version, tolerance=1e-3, spanning_tokens=700):
    before = await sampler.sample(asked())
    assert (first := await gap(learner, before)) < tolerance, first
    spanning = asyncio.create_task(sampler.sample(asked(max_tokens=spanning_tokens, seed=1)))
    await asyncio.sleep(0.1)
    await sampler.pause()
    await learner.step([replace(as_row(asked(), before), advantages=[-1.0] * 8)])
    await sampler.resume(await learner.publish(version))
    after = await sampler.sample(asked())
    assert await gap(learner, before) > 0.5
    assert (last := await gap(learner, after)) < tolerance, last
    assert (after.versions, after.finish) == ([version] * 8, "length")
    return await spanning
