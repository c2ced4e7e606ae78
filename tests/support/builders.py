"""Small records, runners and requests that the tests of several packages build."""

import asyncio
import random

import torch
from helpers import (
    Scripted,
    lines,
)

from rlexp import Call, Environment, Episode, Group, Resources, Score, Task
from rlexp.agents.single_turn import SingleTurn
from rlexp.core.models import Request
from rlexp.core.records import Row
from rlexp.models.local import LocalSampler
from rlexp.models.samplers import Local
from rlexp.rewards.verifier import Verifier
from rlexp.rollout.grader import Grader
from rlexp.rollout.runner import Runner
from rlexp.rollout.token_policy import TokenPolicies
from rlexp.training.rows import make_rows
from rlexp.training.trainer import Trainer


def random_groups(seed):
    rng = random.Random(seed)
    calls = [Call(prompt_ids=[5, 6, 7], ids=rng.choices(range(3, 99), k=4), logprobs=[0] * 4) for _ in range(4)]
    scored = [Episode(task=Task(prompt=""), calls=[call], score=Score(value=i % 2)) for i, call in enumerate(calls)]
    return [Group(episodes=scored)]


def random_rows(seed, count):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        ids = [5, 6, 7, *rng.choices(range(3, 99), k=rng.choice([2, 5, 40]))]
        size = len(ids) - 3
        numbers = {"weights": [0.05] * size, "advantages": [rng.uniform(-1, 1)] * size, "logprobs": [-5.0] * size}
        rows.append(Row(ids=ids, positions=list(range(3, len(ids))), versions=[0] * size, **numbers))
    return rows


def history(run):
    keys = ("step", "group_id", "task_id", "response", "fate")
    return [
        [line[key] for key in keys] for split in ("train", "eval") for line in lines(f"{run}/episodes/{split}.jsonl")
    ]


def call(prompt, ids, role="policy"):
    return Call(prompt_ids=prompt, ids=ids, logprobs=[-i for i in ids], versions=[0] * len(ids), role=role)


def episode(reward, *lengths, status="ok"):
    """A row for each length."""
    calls = [call([100 + i], [7] * length) for i, length in enumerate(lengths)]
    score = None if reward is None else Score(value=reward)
    return Episode(task=Task(prompt=""), calls=calls, score=score, status="error" if reward is None else status)


def rows_of(*groups, **trainer):
    return make_rows([Group(episodes=list(episodes)) for episodes in groups], Trainer(**trainer), max_tokens=16)


END = 2


class Echo(Environment):
    def tasks(self, split):
        return [Task(prompt=f"{split} {i}", answer="yes") for i in range(6)]

    def verify(self, episode):
        return episode.response == episode.task.answer


def runner(chat, sampler, env=None, reward=None, agent=None, max_tokens=600):
    env, reward = env or Echo(), reward or Verifier()
    asyncio.run(reward.setup(Resources(env=env, sandbox=None)))
    settings = Local(max_tokens=max_tokens)
    return Runner("test", Grader(env, reward), agent or SingleTurn(), TokenPolicies(sampler, chat, settings))


def episodes(chat, replies=("yes", "no"), prompt="hi", split="train", **parts):
    sampler = Scripted(*([*chat.encode(reply), END] if isinstance(reply, str) else reply for reply in replies))
    task = Task(id="t1", prompt=prompt, answer="yes")
    return asyncio.run(runner(chat, sampler, **parts).run(task, split, 0, len(replies), 0)).episodes


def request(prompt=(5, 6, 7), **options):
    usual = {"max_tokens": 8, "temperature": 1.0, "stop_ids": frozenset(), "seed": 0}
    return Request(prompt_ids=list(prompt), **usual | options)


def sample(learner, requests, **settings):
    async def main():
        sampler = LocalSampler(Local(**settings), await learner.publish(0))
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(main())


def as_row(asked, completion):
    ids, ones = asked.prompt_ids + completion.ids, [1.0] * len(completion.ids)
    positions = list(range(len(asked.prompt_ids), len(ids)))
    return Row(ids=ids, positions=positions, weights=ones, advantages=ones, logprobs=completion.logprobs, versions=[])


def random_requests(rng, **options):
    stem = rng.choices(range(3, 9), k=60)
    prompts = [stem[: rng.randint(1, 60)] + rng.choices(range(3, 9), k=rng.choice([0, 3, 40])) for _ in range(4)]
    stops = frozenset(range(30))
    return [
        request(rng.choice(prompts), max_tokens=rng.randint(1, 20), stop_ids=stops, seed=i, **options)
        for i in range(16)
    ]


def check_bf16(learner):
    requests = random_requests(random.Random(0))
    rows = list(map(as_row, requests, sample(learner, requests)))
    assert learner.network.bf16
    assert asyncio.run(learner.step(rows))["logprob_gap/mean"] < 0.02
    assert {p.dtype for p in learner.trl.model.parameters() if p.requires_grad} == {torch.float32}


def forked_rows(seed, teacher=False):
    """Groups whose rows share a prompt and now and then more, and are longer than the families' windows."""
    rng, rows = random.Random(seed), []
    for _ in range(3):
        prompt, stem = (rng.choices(range(3, 99), k=rng.randint(5, 40)) for _ in range(2))
        for _ in range(4):
            reply = stem[: rng.choice([0, 0, 3])] + rng.choices(range(3, 99), k=rng.randint(1, 50))
            size = len(reply)
            top = [dict.fromkeys(rng.sample(range(99), rng.randint(0, 3)), -2.0) for _ in reply] if teacher else []
            numbers = {"weights": [0.01] * size, "advantages": [rng.uniform(-1, 1)] * size, "top": top}
            rows.append(Row(ids=prompt + reply, positions=list(range(len(prompt), len(prompt) + size)), **numbers))
    return rows


def gradient_after(learner, rows):
    """Its metrics and its gradient, with adapters that have been moved away from 0."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in learner.trl.model.named_parameters():
            if "lora_" in name:
                parameter.copy_(torch.randn(parameter.shape) * 0.05)
    metrics = learner.backward(rows)
    gradient = torch.cat([p.grad.flatten() for p in learner.trl.model.parameters() if p.grad is not None])
    learner.trl.optimizer.zero_grad()
    return metrics, gradient
