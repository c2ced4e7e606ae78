"""Several learner ranks, as real processes."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from builders import random_rows
from families import make_family
from helpers import RLEXP, assert_counts_add_up, descendants, lines, running, summary, tensors_of, wait_for, write
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM

from rlexp.core.models import Model
from rlexp.jobs.train.loop import Loop
from rlexp.runtime.local import LocalCluster
from rlexp.training import links
from rlexp.training.backend import Job
from rlexp.training.dealing import balanced
from rlexp.training.state import _mapped
from rlexp.training.trainer import Trainer
from rlexp.training.trl_backend import Trl

pytestmark = pytest.mark.long


def drive(model, trainer, work, **backend):
    async def main():
        cluster, job = LocalCluster(), Job(model=Model(name=model), trainer=trainer, temperature=0.8, seed=0)
        try:
            return await work(await Trl(keep_freed_memory=False, **backend).open(job, cluster))
        finally:
            await cluster.close()

    return asyncio.run(main())


def saved(folder):
    state = torch.load(f"{folder}/learner.pt")
    if state["format"] == 2:
        dcp_to_torch_save(f"{folder}/shards", f"{folder}.pt")
        shards = torch.load(f"{folder}.pt")
        state = _mapped(lambda key, tensor: shards.get(key, tensor), state)
    return state["weights"], state["optimizer"]["state"]


def assert_two_ranks_are_one(tiny, parallel, options, **devices):
    # Adam's first moment is a running sum of the gradients, and this epsilon keeps rounding from growing.
    trainer = Trainer(lr=0.05, kl=0.5, pack_tokens=48, max_grad_norm=0.3, trl={"adam_epsilon": 0.1}, **options)
    batches = [random_rows(0, 9), random_rows(1, 1), [], random_rows(2, 6)]  # one rank may have nothing to do

    def steps(name, batches, start=None):
        async def work(learner):
            if start:
                await learner.load(Path(start))
            metrics = [await learner.step(rows) for rows in batches]
            logprobs = await learner.logprobs(random_rows(3, 5))
            for folder, save in ((name, learner.save), (f"{name}-model", learner.export)):
                os.mkdir(folder)
                await save(Path(folder).absolute())
            return metrics, logprobs

        return work

    def two(work):
        return drive(tiny, trainer, work, parallel=parallel, precision="fp32", **devices)

    drive(tiny, trainer, steps("start", batches[:1]), precision="fp32")
    expected = drive(tiny, trainer, steps("one", batches[1:], "start"), precision="fp32")
    found = two(steps("two", batches[1:], "start"))
    torch.testing.assert_close(saved("two"), saved("one"), atol=1e-6, rtol=1e-4)
    torch.testing.assert_close(found[1], expected[1], atol=1e-4, rtol=0)
    torch.testing.assert_close(tensors_of("two-model"), tensors_of("one-model"))
    for ours, theirs in zip(found[0], expected[0], strict=True):
        same = {name: value for name, value in theirs.items() if name != "tokens/computed" and "memory" not in name}
        assert {name: ours[name] for name in same} == pytest.approx(same, rel=1e-3, abs=1e-6)
    assert expected[0][-1]["grad_norm"] > 0.01
    again = [drive(tiny, trainer, steps(f"{name}-on", batches[:1], name), precision="fp32") for name in ("one", "two")]
    torch.testing.assert_close(again[0][1], again[1][1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"gradient_checkpointing": True}, {"lora_rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_have_the_gradient_of_one_and_share_its_checkpoints(tiny, parallel, options):
    assert_two_ranks_are_one(tiny, parallel, options, cpu_ranks=2)


def test_two_ranks_that_share_each_pack_have_the_gradient_of_one(tiny):
    options = {"gradient_checkpointing": True, "loss": "gspo", "entropy_bonus": 0.1}  # a loss that reads whole rows
    assert_two_ranks_are_one(tiny, "fsdp", options, cpu_ranks=2, sequence_parallel=2)


@pytest.mark.slow
def test_two_pairs_of_ranks_have_the_gradient_of_one(tiny):
    assert_two_ranks_are_one(tiny, "fsdp", {"lora_rank": 4}, cpu_ranks=4, sequence_parallel=2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("parallel", "together"), [("ddp", 1), ("fsdp", 1), ("fsdp", 2)])
def test_two_gpus_have_the_gradient_of_one(tiny, parallel, together):
    assert_two_ranks_are_one(tiny, parallel, {}, gpus=2, sequence_parallel=together)


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_fsdp_in_bf16_is_close_to_one_rank(tiny, lora_rank):
    async def work(learner):
        return (await learner.step(random_rows(0, 9)))["grad_norm"]

    trainer = Trainer(lora_rank=lora_rank)
    expected = drive(tiny, trainer, work, precision="bf16")
    assert drive(tiny, trainer, work, precision="bf16", cpu_ranks=2, parallel="fsdp") == pytest.approx(expected, 0.05)


def test_a_broadcast_to_a_server_that_has_died_ends(monkeypatch, offline):
    monkeypatch.setattr(links, "PATIENCE", 0.2)
    sender = links.Links("127.0.0.1", torch.device("cpu"), timeout=600)
    tensors = iter([torch.ones(2)] * 3)
    sender.send([sender.open(1, [])], tensors)
    assert (list(tensors), sender._stores) == ([], {})


@pytest.mark.parametrize("seed", range(20))
def test_ranks_get_every_row_once_and_about_the_same_tokens(seed):
    rows, ranks = random_rows(seed, seed * 3), 1 + seed % 5
    shares = balanced(rows, ranks)
    assert sorted(id(row) for share in shares for row in share) == sorted(map(id, rows))
    even = sum(len(row.ids) for row in rows) / ranks
    assert all(abs(sum(len(row.ids) for row in share) - even) <= 43 for share in shares)


def test_a_run_outlives_a_lost_rank_and_saves_when_every_process_is_signalled(rlexp, toy):
    job = [*toy, "backend.cpu_ranks=2", "trainer.steps=500", "checkpoint.every=2", "tracker=none", "trainer.lr=1e-3"]

    def at_least(steps, resumes):
        wait_for(lambda: Path("run/summary.json").exists() and len(summary()["resumes"]) == resumes, 300)
        wait_for(lambda: summary()["steps"] >= steps)
        return descendants(process.pid)

    with subprocess.Popen([*RLEXP, *job], stderr=subprocess.PIPE, text=True) as process:
        first = at_least(3, 0)
        os.kill(first[1], signal.SIGKILL)
        second = at_least(summary()["steps"] + 4, 1)
        for pid in (process.pid, *second):
            os.kill(pid, signal.SIGTERM)
        printed = process.communicate(timeout=90)[1]
    assert ("Lost learner rank" in printed, "Stopped and saved" in printed) == (True, True), printed
    wait_for(lambda: not any(map(running, first + second)), 20)
    steps = summary()["steps"] + 1
    assert rlexp("resume=run", "backend.cpu_ranks=1", f"trainer.steps={steps}").status == 0
    metrics = lines("run/metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    assert max(line.get("logprob_gap/max", 0) for line in metrics) < 1e-3  # the sampler's copy follows the ranks
    assert_counts_add_up()


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_update_that_runs_out_of_memory_is_made_again_in_smaller_packs(tiny, ranks):
    source = """
        import os
        from pathlib import Path

        def fine(logprobs, advantages):
            return -advantages * logprobs

        def run_out(gradient):
            with open(Path(__file__).with_name("failures"), "a") as log:
                log.write("x")
            raise RuntimeError("CUDA out of memory")

        def hungry(logprobs, advantages):
            if len(logprobs) > 1 and os.environ.get("RANK", "1") == "1":
                logprobs.register_hook(run_out)
            return fine(logprobs, advantages)
        """
    file = write("loss.py", source).absolute()

    def update(name, **backend):
        async def work(learner):
            metrics = await learner.step(random_rows(0, 12))
            os.mkdir(name)
            await learner.save(Path(name).absolute())
            return metrics["grad_norm"], metrics["tokens/trained"]

        trainer = Trainer(lr=0.05, pack_tokens=60, loss=f"{file}:{name}", trl={"adam_epsilon": 0.1})
        return drive(tiny, trainer, work, **backend)

    assert update("hungry", cpu_ranks=ranks) == pytest.approx(update("fine"), rel=1e-5)
    assert Path("failures").read_text()
    torch.testing.assert_close(saved("hungry"), saved("fine"))


def private_bytes(pid):
    """Without mapped files, which ranks share and the system can drop."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", status)[1])


def most_memory(model):
    """Of either rank, from its start to the end of a save, a resume, a publication and an export."""
    peaks = Counter()
    done = threading.Event()

    def watch():
        while not done.wait(0.005):
            for child in psutil.Process().children(recursive=True):
                with suppress(OSError, TypeError):  # it has ended
                    peaks[child.pid] = max(peaks[child.pid], private_bytes(child.pid))

    async def work(learner):
        folder = Path(f"{model}-saved").absolute()
        folder.mkdir()
        await learner.save(folder)
        await learner.load(folder)
        await learner.write(folder / "published")
        await learner.export(folder / "final")

    threading.Thread(target=watch, daemon=True).start()
    try:
        drive(model, Trainer(), work, cpu_ranks=2, parallel="fsdp")
    finally:
        done.set()
    return max(peaks.values())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_no_rank_holds_the_whole_model_while_it_loads_or_saves(kind, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # or glibc keeps what was freed, and it would count
    large = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 32, "moe_intermediate_size": 512}
    for folder, options in (("small", {}), ("large", large)):
        make_family(kind, folder, **options)
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    whole = 4 * sum(tensor.numel() for tensor in tensors_of("large").values())
    share = (most_memory("large") - most_memory("small")) / whole
    print(f"{share:.2f} of {whole / 1e6:.0f} MB")
    assert 0.45 < share < 0.9
    assert tensors_of("large-saved/final").keys() == tensors_of("large").keys()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("qwen3_5", {}), ("gemma3", {}), ("gpt_oss", {"lora_rank": 4})])
def test_a_family_is_sharded_like_any_model(kind, options):
    assert_two_ranks_are_one(make_family(kind), "fsdp", options, cpu_ranks=2)


@pytest.mark.long
def test_the_next_step_samples_during_an_evaluation_and_trains_on_the_same_groups(toy, rlexp, monkeypatch):
    under_way = []
    evaluate = Loop.evaluate

    async def watched(loop):
        under_way.append(len(loop.sources.sources()[0].pending_groups))
        return await evaluate(loop)

    monkeypatch.setattr(Loop, "evaluate", watched)
    job = [*toy, "eval.every=1", "tracker=none", "trainer.lr=1e-4"]
    assert rlexp(*job, "output_dir=one").status == rlexp(*job, "backend.cpu_ranks=2").status == 0
    assert under_way == [0, 0, 0, 0, 0, 4, 4, 0]
    ours, theirs = ([line["response"] for line in lines(f"{run}/episodes/train.jsonl")] for run in ("run", "one"))
    assert ours == theirs
