"""Searches: their rules on made-up trials, and whole ones on a tiny model."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import RLEXP, data, descendants, lines, running, summary, wait_for

from rlexp.launch.sweep.halving import promoted
from rlexp.launch.sweep.optuna_search import OptunaSearch
from rlexp.launch.sweep.seed_search import SeedSearch, evidence
from rlexp.launch.sweep.trials import Halves, Trial, halves
from rlexp.plan.sweep_options import SAMPLERS, Optuna

TASKS = 100


def simulated_race(rng, levels, budget, run_luck=0.15):
    """Tasks differ in hardness and in the arm that they suit. A seed moves all arms, and each arm by itself."""
    arms = [[f"arm={number}"] for number in range(len(levels))]
    search = SeedSearch(arms, 0, budget)
    hardness = rng.normal(0, 1, TASKS) + rng.normal(0, 0.7, (len(levels), TASKS))
    luck = rng.normal(0, 0.2, 1003)
    trials = []
    while proposals := search.propose(trials):
        for (arm, seed), _ in proposals:
            number = int(arm[4:])
            odds = levels[number] + hardness[number] + luck[int(seed[5:])] + rng.normal(0, run_luck)
            right = (rng.random(TASKS) < 1 / (1 + np.exp(-odds))).astype(float).tolist()
            split = Halves(dict(enumerate(right[::2])), dict(enumerate(right[1::2])))
            trials.append(Trial(number=len(trials), varied=[arm, seed], state="finished", evaluations={1: split}))
    return trials, search.conclude(trials, Path())[0]


@pytest.mark.parametrize(("arms", "budget", "run_luck"), [(2, 40, 0.15), (4, 20, 0.6)])
def test_equal_arms_are_told_apart_in_at_most_one_sweep_of_twenty(arms, budget, run_luck):
    rng = np.random.default_rng(0)
    found = [simulated_race(rng, [0] * arms, budget, run_luck)[1] for _ in range(400)]
    called = np.mean([any(other["resolved"] for other in one["against"]) for one in found])
    score = np.mean([one["score"]["mean"] for one in found])
    covered = np.mean([one["score"]["low"] <= 0.5 <= one["score"]["high"] for one in found])
    print(f"called {called:.3f}, winner's score {score:.3f}, covered {covered:.3f}")
    assert called <= 0.05 and covered >= 0.95
    assert score == pytest.approx(0.5, abs=0.012)  # though it was picked for being the highest


def test_the_evidence_allows_for_any_number_of_looks():
    draws = np.random.default_rng(0).normal(size=(1000, 30)).tolist()
    assert 0 < np.mean([any(evidence(own[:count]) >= 20 for count in range(1, 31)) for own in draws]) <= 0.05


def test_a_real_difference_is_resolved_early_and_seeds_go_to_the_leaders():
    rng = np.random.default_rng(0)
    races = [simulated_race(rng, [0, 1], 40) for _ in range(100)]
    resolved = np.mean([found["overrides"] == ["arm=1"] and found["against"][0]["resolved"] for _, found in races])
    jobs = np.mean([len(trials) for trials, _ in races])
    print(f"resolved {resolved:.2f} in {jobs:.1f} jobs")
    assert resolved >= 0.9 and jobs < 20
    trials, _ = simulated_race(rng, [-3, 0, 0], 17)
    assert sum(trial.varied[0] == "arm=0" for trial in trials) <= 4


def searched(space, value, count):
    search = OptunaSearch(Optuna(n_trials=count, sampler=SAMPLERS["tpe"]), space, lambda group: ["a", "b"])
    trials = []
    while proposals := search.propose(trials):
        assert proposals == search.propose(trials)  # as after a resume
        ((varied, params),) = proposals
        last = Halves({0: value(params)}, {1: 0.0})
        trials.append(Trial(number=len(trials), varied=varied, params=params, state="finished", evaluations={1: last}))
    return trials


def test_optuna_closes_in_on_the_best_rate():
    trials = searched(["lr=tag(log,interval(1e-8,1))"], lambda params: -abs(np.log10(params["lr"]) + 5), 25)
    assert max(trial.value for trial in trials) > -0.3
    assert np.mean([trial.value for trial in trials[15:]]) > -1.6  # at random it would be -2.1


@pytest.mark.parametrize(
    ("space", "values"),
    [
        ("x=int(interval(1,3))", {1, 2, 3}),
        ("x=range(0,6,2)", {0, 2, 4}),
        ("x=range(0.1,0.4,0.1)", {0.1, 0.2, 0.3}),
        ("x=shuffle(range(1,3))", {"1", "2"}),
        ("x=choice(c,d)", {"c", "d"}),
        ("x=glob(*)", {"a", "b"}),
    ],
)
def test_a_small_space_is_gone_through_once(space, values):
    trials = searched([space], lambda params: 0.0, 10)
    assert sorted(trial.params["x"] for trial in trials) == sorted(values)


@pytest.mark.parametrize("count", [3, 4, 8, 10, 20, 100])
def test_halving_finds_the_best_in_half_the_steps_whatever_the_order(count):
    for values in (range(count), range(count, 0, -1), [0] * count):
        rungs = [1] * count

        def trials(values=values, rungs=rungs):
            return [
                Trial(
                    number=n, varied=[], state=("pruned", "finished")[own > 2], evaluations={}, at_rungs=[value] * own
                )
                for n, (value, own) in enumerate(zip(values, rungs, strict=True))
            ]

        while going_on := promoted(trials()):
            for trial in going_on:
                rungs[trial.number] += 1
        assert rungs[list(values).index(max(values))] == 3
        assert sum((1, 3, 6)[own - 1] for own in rungs) <= 6 * count / 2


def test_a_trial_that_collapsed_early_draws_no_proposals():
    def trial(rate, value, state):
        last = {1: Halves({0: value}, {1: 0.0})}
        return Trial(number=0, varied=[], params={"lr": rate}, state=state, evaluations=last)

    trials = [trial(10 ** (power / 3 - 6), 1 - abs(power - 3) / 10, "pruned") for power in range(8)]
    rates = []
    for seed in range(15):
        options = Optuna(sampler=SAMPLERS["tpe"] | {"seed": seed})
        search = OptunaSearch(options, ["lr=tag(log,interval(1e-7,1e-2))"], list)
        rates.append(search.propose([*trials, trial(5e-3, 0, "finished")])[0].params["lr"])
    assert np.median(rates) < 1e-4, rates


def killed_and_resumed(job, is_time):
    with subprocess.Popen([*RLEXP, "-m", "hydra/sweeper=optuna", *job, "output_dir=sweep"]) as process:
        wait_for(is_time, 3000, of=process)
        everything = [process.pid, *descendants(process.pid)]
        for pid in everything:
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(running, everything)))
    os.mkdir("elsewhere")
    subprocess.run([*RLEXP, "resume=../sweep"], cwd="elsewhere", check=True)
    return json.loads(Path("sweep/results.json").read_text())["search"]


@pytest.mark.slow
def test_a_search_prunes_and_outlives_a_kill(toy, rlexp):
    import optuna

    job = [*toy[:-4], "trainer.lr=tag(log,interval(1e-5,3e-2))", "trainer.steps=12", "eval.tasks=64", "tracker=none"]
    found = killed_and_resumed([*job, "hydra.sweeper.n_trials=5"], Path("sweep/1/metrics.jsonl").exists)
    runs = [summary(f"sweep/{number}") for number in range(5)]
    assert {run["status"] for run in runs} == {"done", "pruned"} and runs[1]["resumes"]
    assert found["steps"] == sum(run["steps"] for run in runs) == 3 * 2 + 6 + 12
    choosing, scoring = halves(Path(f"sweep/{found['best']}"))[12]
    assert (len(choosing) + len(scoring), choosing.keys() & scoring.keys()) == (64, set())
    assert found["score"]["mean"] == pytest.approx(np.mean(list(scoring.values())))
    assert optuna.load_study(study_name="rlexp", storage="sqlite:///sweep/optuna.db").best_trial.number == found["best"]
    assert rlexp("resume=sweep", "hydra.sweeper.n_trials=6").status == 0
    assert summary("sweep/5")["steps"] and summary("sweep/1") == runs[1]


@pytest.mark.slow
def test_seeds_are_added_until_learning_is_told_from_none(toy, rlexp):
    job = [*toy[:-4], "trainer.lr=0,1e-2", "trainer.steps=12", "eval.tasks=100", "tracker=none", "output_dir=sweep"]
    done = rlexp("-m", "hydra/sweeper=seeds", "hydra/launcher=joblib", *job)
    assert done.status == 0, done.err
    assert re.search(r"The leader is trainer.lr=0.01.*\nIts lead over trainer.lr=0: .* seeds, resolved", done.out)
    assert 11 <= len(json.loads(Path("sweep/sweep.json").read_text())["jobs"]) < 20


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_a_search_finds_a_rate_for_routing_in_half_the_steps(smol, rlexp):
    folder = data("clinc150")
    job = ["env=dataset", f"env.path={folder}", "env.columns.prompt=text", "env.columns.answer=domain"]
    job += [f"env.prompt_file={folder}/route.txt", "eval.temperature=0", "eval.every=0"]
    job += ["trainer.steps=18", "eval.tasks=200"]
    space = ["trainer.lr=tag(log,interval(1e-7,1e-3))", "hydra.sweeper.n_trials=8"]
    found = killed_and_resumed([*job, *space], Path("sweep/2/metrics.jsonl").exists)
    assert rlexp(*job, "output_dir=derived").status == 0
    steps = len(lines("derived/metrics.jsonl"))
    derived = np.mean(list(halves(Path("derived"))[steps].scoring.values()))
    print(found, derived)
    assert found["steps"] <= 8 * steps / 2
    assert found["score"]["high"] >= derived
