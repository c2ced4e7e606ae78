"""Services against a training run: rlexp's own, and a client that speaks Atropos."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers import assert_counts_add_up, lines, make_learner, summary
from services import Client, Running, free_port, group
from stock import gradient_of

from rlexp.core.models import Model
from rlexp.models.chat import ChatFormat
from rlexp.serving.trajectories.scored import ScoredData, to_group
from rlexp.training.rows import make_rows
from rlexp.training.trainer import Trainer

pytestmark = pytest.mark.long

OWN = ["reward=format", "reward.pattern=[0-9]", "env.on_limit=score", "sampler.max_tokens=6"]


def job(tiny, port):
    return [f"model.name={tiny}", f"serve.port={port}", "trainer.lr=1e-3", "tracker=none", "output_dir=run"]


@pytest.mark.slow
def test_services_join_are_mixed_and_evaluated_and_leave(tiny):
    api = Client(free_port())
    mix = ["sources={far:{env:remote,weight:3},arithmetic:{on_limit:score}}", *OWN[:2], "eval.tasks=3"]
    with (
        Running(*job(tiny, api.port), *mix, "trainer.steps=100000", "eval.every=0", "checkpoint.every=2") as run,
        Running("serve", "env", *OWN, f"serve.url={api.url}", "serve.name=far", name="far") as far,
        Running("serve", "env", *OWN, f"serve.url={api.url}", "serve.name=far", name="twin") as twin,
    ):
        run.until(lambda: "step      4/" in run.output and "Serving" in twin.output and "Serving" in far.output)
        for service in (far, twin):
            service.process.terminate()
            service.finish()
        run.until(lambda: lines("run/metrics.jsonl")[-1].get("sources/arithmetic/share") == 1)
        run.process.terminate()
        assert run.process.wait(60) == 1 and "far has left" in run.output
    steps, episodes = lines("run/metrics.jsonl"), lines("run/episodes/train.jsonl")
    assert [step["sources/far/share"] for step in steps[:4]] == [0.75] * 4
    assert max(step.get("logprob_gap/mean", 0) for step in steps) < 1e-4
    assert set(Counter(line["group_id"] for line in episodes).values()) == {8}
    assert Counter(line["env"] for line in lines("run/episodes/eval.jsonl")) == {"far": 3, "arithmetic": 3}
    scores = summary()["eval"]
    assert scores["before"] == pytest.approx(
        sum(scores["envs"][n]["before"] * w for n, w in (("far", 0.75), ("arithmetic", 0.25)))
    )
    assert_counts_add_up()


def sampled(api, prompt, env_id, **options):
    reply = api.post("generate", {"prompt": {"prompt_token_ids": prompt}, "n": 2, "max_tokens": 5} | options)
    pairs = [[next(iter(place[0].items())) for place in choice] for choice in reply["logprobs"]]
    return {
        "tokens": [prompt + [int(token) for token, _ in own] for own in pairs],
        "masks": [[-100] * len(prompt) + [int(token) for token, _ in own] for own in pairs],
        "inference_logprobs": [[1.0] * len(prompt) + [logprob for _, logprob in own] for own in pairs],
        "scores": [0, 1],
        "env_id": env_id,
    }


def test_an_atropos_clients_versions_temperatures_and_dialects(tiny):
    api, chat = Client(free_port()), ChatFormat(Model(name=tiny))
    prompt = chat.prompt([{"role": "user", "content": "Hello"}]).ids
    shape = ["env=atropos", "trainer.steps=3", "trainer.tasks_per_step=1", "trainer.max_staleness=0"]
    with Running(*job(tiny, api.port), *shape) as run:
        run.until(lambda: "can join" in run.output)
        env_id = api.join("mine")
        sglang = {"input_ids": prompt, "sampling_params": {"n": 2, "max_new_tokens": 3, "temperature": 0}}
        first, second = api.post("generate", sglang)
        trl = api.post("v1/generate/", {"prompts": [chat.decode(prompt)], "max_tokens": 3, "temperature": 0})
        assert (
            first == second
            and [entry[1] for entry in first["meta_info"]["output_token_logprobs"]] == trl["completion_ids"][0]
        )
        assert api.post("v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})
        assert [api.send("GET", route)[0] for route in ("health", "batch", "reset_data")] == [200, 409, 409]
        status, reply = api.send("POST", "generate", {"prompt": {"prompt_token_ids": list(range(140, 200))}})
        assert status == 422 and "not in the model's tokens" in reply["detail"]

        old = sampled(api, prompt, env_id)
        api.post("scored_data", sampled(api, prompt, env_id, temperature=0.5))
        run.until(lambda: api.get("status")["current_step"] == 1 and api.queue_size(env_id) == 0)
        api.post("scored_data_list", [old, sampled(api, prompt, env_id)])
        run.until(lambda: api.get("status")["current_step"] == 2)
        tokens = [[*prompt, token, 2] for token in (70, 71)]
        masks = [[-100] * len(prompt) + own[-2:] for own in tokens]
        api.post("scored_data", group(1, env_id) | {"tokens": tokens, "masks": masks})
        run.finish()
    first, second, third = steps = lines("run/metrics.jsonl")
    assert first["logprob_gap/mean"] < 1e-4 and first["service/refused"] == 1 and second["episodes/stale"] == 2
    assert [sum(step[f"service/{key}"] for step in steps) for key in ("no_logprobs", "version_from_arrival")] == [1, 1]
    assert third["episodes/trained"] == 2 and third["grad_norm"] > 0


def rows_of(**more):
    data = ScoredData(**group(1) | {"inference_logprobs": [[1, 1, -2, -3]] * 2} | more)
    return make_rows([to_group(data, str, 0)], Trainer(advantage_scale="none"), 8)


def test_scores_advantages_and_overrides_reach_the_rows():
    def advantages(**more):
        return [row.advantages for row in rows_of(**more)]

    assert advantages() == [[0.5, 0.5], [-0.5, -0.5]]
    assert advantages(advantages=[[9, 9, 1, 2], []]) == [[1, 2], [-0.5, -0.5]]
    assert advantages(overrides=[{"set_advantage_to_zero": True}]) == [[-0.5, -0.5]]
    assert advantages(group_overrides={"sft": True}, scores=[0, 0]) == [[1, 1], [1, 1]]
    heats = {"overrides": [{"temperature": 0.3}], "generation_params": {"temperature": 0.6}}
    assert [row.temperature for row in rows_of(**heats, group_overrides={"temperature": 0.9})] == [0.3, 0.6]
    (row, _) = rows_of(tokens=[[5, 6, 7, 8, 9]] * 2, masks=[[5, 6, -100, 8, 9]] * 2, inference_logprobs=[])
    assert (row.positions, row.logprobs) == ([1, 3, 4], [])


def test_a_teachers_logprobs_and_each_temperature_reach_the_gradient(tiny):
    from transformers import AutoModelForCausalLM

    teacher = {"distill_token_ids": [[[], [], [3, 4], [8]]] * 2, "distill_logprobs": [[[], [], [-1, -2], [-0.5]]] * 2}
    rows = rows_of(**teacher, overrides=[{"temperature": 0.5}])
    learner, model = make_learner(tiny, max_grad_norm=0), AutoModelForCausalLM.from_pretrained(tiny)
    own = asyncio.run(learner.logprobs(rows))
    learner.backward([replace(row, logprobs=logprobs) for row, logprobs in zip(rows, own, strict=True)])
    for row, heat, advantage in zip(rows, (0.5, 1), (0.5, -0.5), strict=True):
        logprobs = (model(torch.tensor([row.ids])).logits[0] / heat).log_softmax(-1)
        for place, ids, theirs in ((2, [3, 4], [-1.0, -2.0]), (3, [8], [-0.5])):
            p, q = logprobs[place - 1, ids].exp(), torch.tensor(theirs).exp()
            kl = (p * (p / q).log()).sum() + (1 - p.sum()) * ((1 - p.sum()) / (1 - q.sum())).log()
            ((kl - advantage * logprobs[place - 1, row.ids[place]]) / 4).backward(retain_graph=True)
    torch.testing.assert_close(gradient_of(learner.network.model), gradient_of(model), atol=1e-5, rtol=1e-3)
