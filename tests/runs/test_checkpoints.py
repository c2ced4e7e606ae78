"""Evaluation during training, which checkpoints stay, exports, and what a resume may change."""

from pathlib import Path

import pytest
import torch
from helpers import assert_counts_add_up, lines, make_model, summary, write, write_rows
from safetensors.torch import load_file


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def kept():
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in Path("run/checkpoints").iterdir())


def test_other_environments_are_evaluated_with_their_own_settings(rlexp, toy):
    sums = [{"prompt": f"{i}", "answer": i} for i in range(20)]
    write_rows("train.jsonl", sums)
    write_rows("hard.jsonl", sums[:15])
    own = "samples:3,temperature:0,max_tokens:5,tasks:all,on_limit:score,columns.answer:answer"
    envs = f"[countdown,{{env:dataset,path:hard.jsonl,{own}}}]"
    job = ["env=dataset", "env.path=train.jsonl", "sampler.max_tokens=8", "eval.max_tokens=3", "eval.samples=2"]
    done = rlexp(*toy, *job, f"eval.envs={envs}", "eval.every=2", "eval.tasks=4", "checkpoint.best=hard")
    assert done.status == 0, done.err
    held_out = [line for line in lines("run/episodes/eval.jsonl") if line["step"] == 2]
    by_env = {name: [line for line in held_out if line["env"] == name] for name in ("dataset", "countdown", "hard")}
    assert [(len(own), max(e["tokens"] for e in own)) for own in by_env.values()] == [(4, 3), (8, 3), (45, 5)]
    assert len({(line["task_id"], line["response"]) for line in by_env["hard"]}) == 15  # greedy
    assert all("match" in line["reason"] for line in by_env["hard"])  # the run's own reward
    assert not {line["task_id"] for line in by_env["hard"]} & {e["task_id"] for e in lines("run/episodes/train.jsonl")}
    assert {"eval/pass@2", "eval/hard/pass@3", "eval/countdown/reward"} <= lines("run/metrics.jsonl")[1].keys()
    assert summary()["eval"]["envs"]["countdown"] == {"before": 0, "after": 0}
    assert "held-out reward of hard at step 3" in done.out
    assert rlexp("resume=run", "trainer.steps=4").status == 0
    assert_counts_add_up()


@pytest.mark.parametrize("lora", [0, 4])
def test_the_best_and_the_latest_are_kept_and_exported(rlexp, toy, lora):
    source = """
        def fn(completions, trainer_state):
            return [-abs(trainer_state.global_step - 3) + len(text) / 1000 for text in completions]
    """
    write("grade.py", source)
    job = [word for word in toy if "reward" not in word]
    job += ["reward=grade.py:fn", "trainer.schedule=constant", f"trainer.lora_rank={lora}", "tracker=none"]
    options = ["trainer.steps=8", "eval.every=1", "checkpoint.every=2", "checkpoint.keep=2", "checkpoint.best=true"]
    assert rlexp(*job, *options).status == 0
    assert kept() == ["3", "6", "8", "best"]
    assert rlexp(*job, "trainer.steps=3", "output_dir=three").status == 0
    assert rlexp("export", "run", "checkpoint=best").status == 0
    assert rlexp("export", "run/checkpoints/step-00000008", "output_dir=last").status == 0
    torch.testing.assert_close(weights("run/export-3"), weights("three/model"))
    torch.testing.assert_close(weights("last"), weights("run/model"))
    assert "only: 3, 6, 8, latest, best" in rlexp("export", "run", "checkpoint=4").err
    assert "not empty" in rlexp("export", "run", "output_dir=three").err


def test_a_finished_run_takes_more_steps_and_records_them(rlexp, toy):
    assert rlexp(*toy, "trainer.steps=2", "checkpoint.best=false").status == 0
    assert "below the 2" in rlexp("resume=run", "trainer.steps=1").err
    refused = rlexp("resume=run", "trainer.steps=4", "trainer.lr=1", "seed=3", "trainer.trl.adam_beta1=0.5")
    assert all(key in refused.err for key in ("trainer.lr (it was 0.01)", "seed", "trainer.trl.adam_beta1"))
    assert rlexp("resume=run", "trainer.steps=4", "checkpoint.keep=all").status == 0
    assert [line["lr"] for line in lines("run/metrics.jsonl")] == pytest.approx([0.01, 0.005, 0.005, 0.0025])
    (resume,) = summary()["resumes"]
    assert (resume["step"], resume["changes"]) == (2, {"trainer.steps": [2, 4], "checkpoint.keep": [1, "all"]})
    assert (summary()["status"], kept()) == ("done", ["2", "4"])


def test_a_run_starts_from_an_earlier_one(rlexp, toy):
    assert rlexp(*toy, "trainer.lora_rank=4").status == 0
    assert rlexp(*toy, "model.name=run", "trainer.lr=0", "output_dir=next").status == 0
    torch.testing.assert_close(weights("next/model"), weights("run/model"))
    assert summary("next")["eval"]["before"] == summary()["eval"]["after"]
    file = Path("run/summary.json")
    file.write_text(file.read_text().replace('"done"', '"interrupted"'))
    assert "rlexp export" in rlexp(*toy, "model.name=run", "output_dir=third").err


def test_adapters_are_never_put_on_a_model_that_has_changed(rlexp, toy, tmp_path):
    assert rlexp(*toy, f"model.name={make_model(tmp_path / 'base')}", "trainer.lora_rank=4").status == 0
    make_model(tmp_path / "base", initializer_range=0.2)
    for done in (rlexp("resume=run", "trainer.steps=9"), rlexp("export", "run")):
        assert (done.status, "has changed since this run started" in done.err) == (2, True)
    assert not list(Path("run").glob("*export*"))


def test_an_evaluation_that_fails_loses_no_training(rlexp, toy):
    source = """
        import os

        def fn(completions, trainer_state):
            assert len(completions) > 1 or trainer_state.global_step < 3 or os.path.exists("mended")
            return [len(text) for text in completions]
    """
    write("grade.py", source)
    assert rlexp(*[word for word in toy if "reward" not in word], "reward=grade.py:fn").status == 1
    Path("mended").touch()
    write("grade.py", source.replace("< 3", "< 2"))
    done = rlexp("resume=run")
    assert ("Resuming at step 3" in done.out, "grade.py changed since" in done.err) == (True, True)
    assert (summary()["status"], summary()["eval"]["after"] > 0) == ("done", True)
    assert_counts_add_up()


def test_a_tied_embedding_takes_no_adapter(rlexp, toy):
    done = rlexp(*toy, "trainer.lora_rank=4", "trainer.lora_targets=[q_proj,embed_tokens]")
    assert (done.status, "ties its embedding" in done.err) == (2, True)
