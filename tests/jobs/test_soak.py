"""Long and large runs, with kills, a full disk and a stalled endpoint."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from endpoint import StandIn
from helpers import RLEXP, assert_counts_add_up, descendants, lines, need, running, summary, wait_for, write

from rlexp.runs.report import write_report

pytestmark = [pytest.mark.outside, pytest.mark.timeout(1800)]
# It varies in every group, so each step has an update. Like any function of a user's, it runs in another process.
NOISE = "import zlib\ndef score(response):\n    return zlib.crc32(response.encode()) % 7\n"


@pytest.fixture
def job(tiny):
    write("noise.py", NOISE)
    usual = ["env.on_limit=score", "sampler.max_tokens=4", "trainer.lr=1e-5", "eval.tasks=8", "output_dir=run"]
    return [f"model.name={tiny}", "reward=noise.py:score", *usual]


def steps_done(run="run"):
    file = Path(run, "metrics.jsonl")
    return file.read_bytes().count(b"\n") if file.exists() else 0


def assert_whole(steps, run="run"):
    assert summary(run)["status"] == "done"
    assert [line["step"] for line in lines(f"{run}/metrics.jsonl")] == list(range(1, steps + 1))
    assert_counts_add_up(run)
    groups = Counter(line["group_id"] for line in lines(f"{run}/episodes/train.jsonl") if line["fate"] != "unused")
    assert len(set(groups.values())) == 1, "a draw was trained on twice"


@pytest.mark.slow
def test_600_steps_outlive_random_kills(job):
    rng, words = random.Random(0), [*job, "trainer.steps=600", "runtime.workers=1", "checkpoint.every=7"]
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
        with subprocess.Popen([*RLEXP, *words], stdout=subprocess.DEVNULL) as driver:
            for kills_driver in (False, True):
                goal = steps_done() + rng.randint(10, 40)
                wait_for(lambda goal=goal: steps_done() > goal, 600, of=driver)
                time.sleep(rng.random() / 4)
                started = descendants(driver.pid)
                os.kill(*((driver.pid, number) if kills_driver else (rng.choice(started), signal.SIGKILL)))
            driver.wait(120)
        wait_for(lambda started=started: not any(map(running, started)), 30)
        write_report(Path("run"))
        assert summary()["status"] == ("running" if number == signal.SIGKILL else "interrupted")
        words = ["resume=run"]
    with subprocess.Popen([*RLEXP, *words], stdout=subprocess.DEVNULL) as driver:
        sizes = []
        for goal in (350, 590):
            wait_for(lambda goal=goal: steps_done() > goal, 600, of=driver)
            started = descendants(driver.pid)
            sizes.append(sum(psutil.Process(pid).memory_info().rss for pid in (driver.pid, *started)) / 1e6)
    print("MB at steps 350 and 590:", sizes, summary()["episodes"])
    assert driver.returncode == 0 and sizes[1] < 1.03 * sizes[0]
    wait_for(lambda: not any(map(running, started)), 30)
    assert_whole(600)


def outlive_kills(words, run, kills, rng):
    """Each comes a few steps on, at any moment of a step or of a save. Every fifth comes during the start."""

    def steps():
        return steps_done(run) + steps_done(f"{run}/warm_start")

    for kill in range(kills):
        with subprocess.Popen([*RLEXP, *words], stdout=subprocess.DEVNULL) as driver:
            if kill % 5 == 4:
                time.sleep(rng.uniform(1, 8))
            else:
                goal = steps() + rng.randint(1, 4)
                wait_for(lambda goal=goal: steps() > goal, 600, of=driver)
                time.sleep(rng.random() / 8)
            started = descendants(driver.pid)
            assert driver.poll() is None, "the run has ended, or could not go on"
            driver.kill()
        wait_for(lambda started=started: not any(map(running, started)), 30)
        words = [f"resume={run}"]
    subprocess.run([*RLEXP, *words], stdout=subprocess.DEVNULL, check=True, timeout=900)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_warm_start_its_run_and_a_fork_outlive_50_kills(job):
    rng = random.Random(0)
    words = [*job, "trainer.warm_start=50", "trainer.steps=250", "checkpoint.every=2", "eval.every=25"]
    outlive_kills(words, "run", 38, rng)
    outlive_kills(["fork=run", "trainer.steps=400", "output_dir=fork"], "fork", 12, rng)
    assert_whole(250)
    assert [line["step"] for line in lines("run/warm_start/metrics.jsonl")] == list(range(1, 51))
    assert summary("fork")["status"] == "done"
    assert [line["step"] for line in lines("fork/metrics.jsonl")][-150:] == list(range(251, 401))
    assert_counts_add_up("fork")


@pytest.mark.slow
def test_ten_times_the_tasks_and_the_group_size(job):
    sizes = ["trainer.tasks_per_step=40", "trainer.group_size=80", "trainer.steps=8"]
    subprocess.run([*RLEXP, *job, *sizes], check=True, timeout=1500)
    peaks = [line["memory/peak_gb"] for line in lines("run/metrics.jsonl")]
    print("Peak GB:", peaks)
    assert peaks[-1] < 1.05 * peaks[3] and len(lines("run/episodes/train.jsonl")) == 8 * 3200
    assert_whole(8)


@pytest.fixture
def disk():
    """A small one, and the function that sets its size."""
    os.mkdir("disk")
    need(subprocess.run(["mount", "-t", "tmpfs", "none", "disk"]).returncode == 0, "mounting a small disk needs root")
    yield lambda size: subprocess.run(["mount", "-o", f"remount,size={size}", "disk"], check=True)
    subprocess.run(["umount", "--lazy", "disk"], check=True)


@pytest.mark.parametrize(
    ("size", "reached"),
    [("64k", (False, False)), ("300k", (True, False)), ("650k", (True, True))],
    ids=["episodes", "checkpoint", "report"],
)
def test_a_full_disk_is_one_message_and_the_run_resumes(rlexp, toy, disk, size, reached):
    disk(size)
    done = rlexp(*toy, "output_dir=disk/run", "tracker=none")
    assert done.status == 1 and done.err.endswith("full. Free some space.\nTo continue: rlexp resume=disk/run\n"), (
        done.err
    )
    assert summary("disk/run")["status"] in ("running", "failed")
    assert ("at step 3" in done.out, Path("disk/run/model").exists()) == reached
    disk("20m")
    assert rlexp("resume=disk/run").status == 0
    assert_whole(3, "disk/run")


@pytest.mark.parametrize(
    "key",
    [
        "trainer.group_size",
        "trainer.max_staleness",
        "trainer.passes",
        "eval.samples",
        "runtime.workers",
        "sandbox.warm",
    ],
)
def test_a_size_past_its_limit_is_refused(rlexp, key):
    done = rlexp(f"{key}=1000000000", "--cfg", "job")
    assert done.status == 2 and key.partition(".")[2] in done.err, done.err


def test_a_stalled_judge_gives_no_reward_and_ends_the_run_in_time(rlexp, job):
    with StandIn(lambda body: time.sleep(20) or "Score: 1") as server:
        judge = f"models.judge={{base_url:'{server.url}',name:j,timeout:0.3,retries:0}}"
        sizes = ["trainer.steps=600", "trainer.no_signal_patience=2", "trainer.tasks_per_step=1", "eval.tasks=0"]
        done = rlexp(*job[:1], *job[2:], "reward=judge", judge, *sizes)
    assert done.status == 1 and "models.judge.timeout" in done.err, done.err
    assert {line["reward"] for line in lines("run/episodes/train.jsonl") if line["response"].strip()} == {None}
    assert_counts_add_up()
