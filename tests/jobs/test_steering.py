"""Forks, rules that stop a run, and what a run leaves to take away."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
import yaml
from helpers import TEMPLATE, lines, make_model, summary, tensors_of, write
from mlflow import MlflowClient
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from rlexp.jobs.train.endings import Stopper
from rlexp.plan.options import StopRules
from rlexp.plan.overrides import load_settings
from rlexp.training.casting import rounded


def trains(rlexp, *words):
    done = rlexp("tracker=none", *words)
    assert done.status == 0, done.err
    return done


def test_a_fork_goes_on_as_its_parent_did_unless_it_is_told_otherwise(rlexp, toy):
    trains(rlexp, *toy, "trainer.steps=4", "checkpoint.every=2", "checkpoint.keep=all")
    trains(rlexp, "fork=run:2", "output_dir=same")
    torch.testing.assert_close(tensors_of("same/model"), tensors_of("run/model"), atol=0, rtol=0)
    parent = summary("same")["parent"]
    assert parent == {"run": os.path.abspath("run"), "id": summary()["id"], "step": 2, "changes": {}}
    assert list(summary("same")["curves"]["eval/reward"]) == ["2", "4"]

    changes = ["sampler.max_tokens=20", "trainer=dapo", "trainer.lr=1e-3", "trainer.updates_per_step=2", "seed=1"]
    assert "start from the first" in trains(rlexp, "fork=run", *changes, "output_dir=other").out
    steps = lines("other/metrics.jsonl")
    assert [line["step"] for line in steps] == [5, 6, 7, 8]
    assert steps[0]["lr"] == pytest.approx(1e-3 / 2)
    assert max(line["tokens"] for line in lines("other/episodes/train.jsonl")) == 20
    assert summary("other")["parent"]["changes"]["sampler.max_tokens"] == [12, 20]
    assert rlexp("compare", "run", "same", "other").status == 0

    for words, cause in {
        "fork=run:3": "only: 2, 4",
        "fork=run trainer.steps=3": "set trainer.steps=7",
        "fork=run trainer.lora_rank=4": "cannot change trainer.lora_rank",
        "eval fork=run": "model.name",
        "resume=run sampler.max_tokens=20": "fork=run",
    }.items():
        done = rlexp(*words.split())
        assert (done.status, cause in done.err) == (2, True), done.err
    shutil.rmtree("run")
    trains(rlexp, "resume=other", "trainer.steps=9")


def test_a_fork_of_a_warm_started_adapter_outlives_its_parent(rlexp, tiny):
    write("rows.csv", "question,answer\n" + "".join(f"q{n},{'ab'[n % 2]}\n" for n in range(40)))
    write("more.csv", "question,answer\n" + "".join(f"r{n},a\n" for n in range(40)))
    job = [f"model.name={tiny}", "env=dataset", "env.path=rows.csv", "trainer.lora_rank=2", "sampler.max_tokens=3"]
    trains(rlexp, *job, "trainer.warm_start=2", "trainer.steps=1", "output_dir=run")
    assert "trained on 36 of the 40" in trains(rlexp, "fork=run", "env.path=more.csv", "env.eval_path=rows.csv").err
    trains(rlexp, "fork=run", "output_dir=later")
    trains(rlexp, "fork=run:0", "output_dir=anew")
    assert summary("anew")["curves"] == summary()["curves"]
    shutil.rmtree("run")
    assert rlexp("export", "later", "dtype=fp32").status == 0
    torch.testing.assert_close(tensors_of("later/export-2"), tensors_of("later/model"))


@pytest.mark.parametrize(
    ("rules", "held_out", "stops"),
    [
        ({"target": 0.5}, [0.6], False),
        ({"target": 0.5}, [0.1, 0.5], True),
        ({"plateau": 2}, [0.1, 0.3, 0.3, 0.4], False),
        ({"plateau": 2}, [0.1, 0.3, 0.2, 0.3], True),
        ({"plateau": 2, "min_gain": 0.15}, [0.1, 0.3, 0.3, 0.4], True),
        ({"minutes": 1}, [], True),
        ({"minutes": 1.1}, [], False),
        ({"tokens": 400}, [], True),
        ({"tokens": 401}, [], False),
    ],
)
def test_each_rule_stops_at_its_mark(rules, held_out, stops):
    step = {"time/step": 20, "time/eval": 9, "time/save": 1, "tokens/per_second": 10}
    assert bool(Stopper(StopRules(**rules), [step, step]).ending(held_out)) == stops


def test_a_run_that_a_rule_stops_is_evaluated_exported_and_can_go_on(rlexp, toy):
    done = trains(rlexp, *toy, "trainer.steps=50", "stop.tokens=500")
    first = summary()
    assert (first["status"], first["steps"]) == ("done", 2) and "stop.tokens=500" in done.out
    assert first["eval"]["after"] is not None and Path("run/model/config.json").exists()
    trains(rlexp, "resume=run", "stop.tokens=null", "stop.target=0.9", "eval.every=2")
    *earlier, last = summary()["curves"]["eval/reward"].values()
    assert max(earlier) < 0.9 <= last and summary()["steps"] < 50


def test_an_evaluation_of_a_run_takes_its_task_and_can_take_its_start(rlexp, tmp_path):
    model = make_model(tmp_path / "model")
    write("model/chat_template.jinja", TEMPLATE + "{{ mark }}")
    write("rows.csv", "text,answer\n" + "".join(f"q{n},1\n" for n in range(100)))
    job = [f"model.name={model}", "env=dataset", "env.path=rows.csv", "env.columns.prompt=text", "env.on_limit=score"]
    job += ["reward=format", "reward.pattern=[0-9]", "model.chat_template_kwargs.mark=!", "sampler.max_tokens=5"]
    trains(rlexp, *job, "trainer.warm_start=0", "trainer.steps=4", "trainer.lr=1e-2", "output_dir=run")
    assert rlexp("eval", "model.name=run", "output_dir=own").status == 0
    assert summary("own")["eval"]["after"] == summary()["eval"]["after"]
    replies = [{line["response"] for line in lines(f"{run}/episodes/eval.jsonl")} for run in ("own", "run")]
    assert len(replies[0]) == 10 and replies[0] < replies[1]
    other = load_settings(["model.name=run", "env=countdown"], command="eval")
    assert (other.name, other.model.chat_template_kwargs) == ("countdown", {"mark": "!"})
    assert load_settings(["model.name=run", "sampler.max_tokens=9"], command="eval").sampler.max_tokens == 9

    done = rlexp("eval", "model.name=run", "against=start", "hydra/launcher=joblib", "-m", "output_dir=pair")
    assert done.status == 0, done.err
    assert [summary(f"pair/{job}")["eval"]["after"] for job in "01"] == list(summary()["eval"].values())
    assert Path("pair/compare/compare.html").exists()


def test_top_k_and_top_p_narrow_an_evaluation(rlexp, tiny):
    def replies(*words):
        shutil.rmtree("run", ignore_errors=True)
        job = [
            "eval",
            f"model.name={tiny}",
            "eval.tasks=1",
            "eval.samples=200",
            "sampler.max_tokens=1",
            "output_dir=run",
        ]
        assert rlexp(*job, *words).status == 0
        return {line["calls"][0]["ids"][0] for line in lines("run/episodes/eval.jsonl")}

    three = replies("sampler.top_k=3")
    assert len(three) == 3
    assert (
        replies("eval.top_p=1e-6")
        == replies("sampler.temperature=0")
        < replies("eval.top_k=3", "eval.top_p=0.6")
        < three
    )


def test_an_export_has_its_sources_type_a_card_and_ordinary_modes(rlexp, toy, tiny):
    shutil.copytree(tiny, "half")
    AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).save_pretrained("half")
    trains(rlexp, *toy, "model.name=half", "trainer.lora_rank=4", "env.system_prompt=Be brief.")
    assert "in bf16" in rlexp("export", "run").out
    assert {tensor.dtype for tensor in tensors_of("run/export-3").values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained("run/export-3").dtype == torch.bfloat16
    card = Path("run/export-3/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert f"| 3 | 16 | {summary()['eval']['after']:.3f} [" in card and "`trainer.lr` | `0.01`" in card
    assert "system message is:\n\n      Be brief.\n" in card
    assert "`half`" in card and os.getcwd() not in card
    usual = stat.S_IMODE(write("usual", "").stat().st_mode)
    assert {stat.S_IMODE(file.stat().st_mode) for file in Path("run").glob("[em][xo]*/*")} == {usual}

    assert rlexp("export", "run", "adapter=true").status == 0
    ids = torch.arange(5, 25)[None]
    adapted = AutoPeftModelForCausalLM.from_pretrained("run/adapter-3", dtype=torch.float32)
    own = AutoModelForCausalLM.from_pretrained("run/model")(ids).logits.log_softmax(-1)
    torch.testing.assert_close(adapted(ids).logits.log_softmax(-1), own, atol=1e-4, rtol=0)
    with adapted.disable_adapter():
        assert (adapted(ids).logits.log_softmax(-1) - own).abs().max() > 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_a_small_update_on_average(dtype):
    start = torch.rand(200_000, generator=(generator := torch.Generator().manual_seed(0))).add(1).to(dtype).float()
    assert torch.equal(rounded(start, dtype, generator).float(), start)
    for update in (2e-4, -2e-4):
        assert ((start + update).to(dtype).float() - start).abs().median() == 0
        assert (rounded(start + update, dtype, generator).float() - start).mean() == pytest.approx(update, rel=0.05)


def test_mlflow_gets_a_name_tags_the_report_and_samples(rlexp, toy):
    job = [*toy, "reward.pattern=never", "trainer.no_signal_patience=2", "name=first try", "tags.idea=digits"]
    assert rlexp(*job).status == 1
    store = MlflowClient()
    experiment = store.get_experiment_by_name("rlexp").experiment_id
    (run,) = store.search_runs([experiment], f"tags.`rlexp.id` = '{summary()['id']}'")
    assert (run.info.run_name, run.info.status) == ("first try", "FINISHED")
    assert {"idea": "digits", "env": "arithmetic", "rlexp.status": "no_signal"}.items() <= run.data.tags.items()
    assert "report.html" in [artifact.path for artifact in store.list_artifacts(run.info.run_id)]
    table = store.load_table(experiment, "samples.json", [run.info.run_id])
    assert len(table) == 16 and {"prompt", "response", "reward"} <= set(table)
