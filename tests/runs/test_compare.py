"""`rlexp compare`, mostly on folders that are written here so that every figure can be worked out."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from browser import chromium, visit  # noqa: F401
from helpers import lines, snapshot, summary
from scipy import stats

from rlexp.config.grammar import apply
from rlexp.core.files import write_json
from rlexp.runs import charts
from rlexp.runs.charts import Series, line_chart
from rlexp.runs.compare.estimates import difference
from rlexp.runs.folder import EPISODES, METRICS, RunFolder
from rlexp.runs.scores import Sample, results
from rlexp.runs.sweeps import Sweep, SweepJob

SVG = "{http://www.w3.org/2000/svg}"
MARKUP = "</script></svg><img src=x onerror=alert(1)>"


def config(*overrides):
    tree = {"seed": 0, "env": {"type": "sums"}, "eval": {"envs": []}, "trainer": {"type": "grpo", "lr": 0.1}}
    return apply(tree, overrides)


def make_run(path, held_out, *overrides, status="done", command="train", cost=10, reason="", tree=None):
    """`held_out` is {step: a reward, None or a list of them for each task}. A step takes `cost` tokens and 2 s."""
    folder = RunFolder(Path(path), new=True)
    tree = tree or config(f"output_dir={path}", *overrides)
    folder.write_config(tree)
    write_json(folder.path / "summary.json", {"command": command, "status": status, "reason": reason})
    episodes = (
        {"step": step, "env": tree["env"]["type"], "task_id": f"t{task}", "reward": reward}
        | {"correct": None, "parts": {"format": 0.25}, "tokens": cost + task}
        for step, tasks in held_out.items()
        for task, samples in enumerate(tasks)
        for reward in (samples if isinstance(samples, list) else [samples])
    )
    folder.append(EPISODES["eval"], episodes)
    line = {"time/step": 2.0, "time/eval": 50, "tokens/per_second": cost / 2}
    folder.append(METRICS, (line | {"step": n, "entropy": n * cost} for n in range(1, max(held_out, default=0) + 1)))
    folder.close()


def sheet(name, **where):
    """Quoted cells are text, and the others numbers."""
    with open(f"out/{name}.csv", newline="", encoding="utf-8") as file:
        rows = csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC)
        return [row for row in rows if all(row[key] == value for key, value in where.items())]


def held_out(name, arm, *columns):
    return [tuple(row[column] for column in columns) for row in sheet(name, arm=arm, metric="eval/reward")]


@pytest.fixture
def compare(rlexp):
    def command(*words):
        result = rlexp("compare", *words, "output_dir=out")
        assert result.status == 0, result.err
        return result

    return command


@pytest.fixture
def sweep():
    """Two rates by two seeds."""
    ends = [[0, 0, 1, 0], [0, 1, 1, 0], [1, 1, 1, 0], [1, 1, 1, 1]]
    varied = [[f"trainer.lr={lr}", f"seed={seed}"] for lr in (0.1, 0.2) for seed in (0, 1)]
    for number, (words, end) in enumerate(zip(varied, ends, strict=True)):
        make_run(f"sweep/{number}", {0: [0, 0, 0, 0], 4: end}, *words)
    jobs = [SweepJob(varied=words, config=config(*words)) for words in varied]
    Sweep(command="train", jobs=jobs, parallel=1).write(Path("sweep"))
    return "sweep"


def test_seeds_alone_have_no_columns_for_a_difference(compare, sweep):
    alone, both = compare("sweep/0", "sweep/1").out, compare(sweep).out
    assert [("difference" in out, "paired" in out, "seed sd" in out) for out in (alone, both)] == [(0, 0, 1), (1, 1, 1)]


def test_a_sweep_is_paired_by_task_and_averaged_over_seeds(compare, sweep):
    before = snapshot(Path(sweep))
    out = compare(sweep, "sweep/0").out
    assert snapshot(Path(sweep)) == before
    assert out.splitlines()[1:4] == [
        "  arm  seeds  state     trainer.lr",
        "  A    0,1    finished  0.1",
        "  B    0,1    finished  0.2",
    ]
    tasks = stats.ttest_rel([1, 1, 1, 0.5], [0, 0.5, 1, 0]).confidence_interval()
    seeds = stats.ttest_ind([0.75, 1], [0.25, 0.5], equal_var=False).confidence_interval()
    columns = ("mean", "seed_sd", "difference", "difference_low", "difference_high", "seeds_low", "seeds_high")
    assert held_out("results", "B", *columns) == [pytest.approx((0.875, 0.25 / 2**0.5, 0.5, *tasks, *seeds))]
    assert f"+0.500      [{tasks.low:+.3f}, {tasks.high:+.3f}]  [{seeds.low:+.3f}, {seeds.high:+.3f}]" in out
    assert held_out("curves", "A", "steps", "mean", "lowest_seed", "highest_seed")[1] == (4, 0.375, 0.25, 0.5)
    assert held_out("differences", "B", "steps", "difference") == [(0, 0), (4, 0.5)]


def test_intervals_agree_with_scipy_and_with_a_worked_case():
    random = np.random.default_rng(0)
    ours, theirs = random.normal(1, 3, (5, 20)), random.normal(0, 1, (3, 20))
    found = difference(ours, theirs)
    paired = stats.ttest_rel(ours.mean(axis=0), theirs.mean(axis=0)).confidence_interval()
    welch = stats.ttest_ind(ours.mean(axis=1), theirs.mean(axis=1), equal_var=False).confidence_interval()
    assert (found.over_tasks.low, found.over_tasks.high, *found.over_seeds) == pytest.approx((*paired, *welch))
    # 3 won and 1 lost of 18 become 4 and 2 of 20: 0.1 ± 1.96 · √((0.3 - 0.1²) / 20)
    flips = difference(np.array([[1.0] * 3 + [0] * 15]), np.array([[0.0] * 17 + [1]]))
    assert (flips.over_tasks.mean, flips.over_seeds) == (pytest.approx(2 / 18), None)
    assert (flips.over_tasks.low, flips.over_tasks.high) == pytest.approx((-0.1360, 0.3360), abs=1e-4)
    assert difference(np.full((2, 3), 0.3), np.full((2, 3), 0.2)).over_tasks.low is None


@pytest.mark.parametrize(
    ("tasks", "seeds", "rate", "gain"), [(30, 1, 0.02, 0.05), (200, 1, 0.6, 0.1), (30, 3, 0.6, 0.1), (200, 3, 0.6, 0.1)]
)
def test_intervals_cover_the_truth(tasks, seeds, rate, gain):
    """A task's chance is uniform up to `rate`, and `gain` higher in the second arm."""
    random, over_tasks, over_seeds = np.random.default_rng(1), [], []
    for _ in range(1000):
        chances = random.uniform(0, rate, tasks)
        found = difference(*(1.0 * (random.random((seeds, tasks)) < chances + more) for more in (gain, 0)))
        over_tasks.append(found.over_tasks.low <= gain <= found.over_tasks.high)
        over_seeds += [found.over_seeds[0] <= gain <= found.over_seeds[1]] if found.over_seeds else []
    print(f"coverage over tasks {np.mean(over_tasks):.3f}, over seeds {np.mean(over_seeds or [np.nan]):.3f}")
    assert 0.93 <= np.mean(over_tasks) <= (0.975 if rate > 0.1 else 1)
    assert seeds == 1 or 0.93 <= np.mean(over_seeds) <= 0.99


def test_only_the_interval_over_seeds_allows_for_the_luck_of_a_seed():
    random = np.random.default_rng(2)

    def arm():
        return 1.0 * (random.random((3, 200)) < random.normal(0.5, 0.05, (3, 1)))

    found = [difference(arm(), arm()) for _ in range(1000)]
    over_tasks = np.mean([one.over_tasks.low <= 0 <= one.over_tasks.high for one in found])
    over_seeds = np.mean([one.over_seeds[0] <= 0 <= one.over_seeds[1] for one in found])
    print(f"coverage over tasks {over_tasks:.3f}, over seeds {over_seeds:.3f}")
    assert over_tasks < 0.8 < 0.94 < over_seeds


def test_curves_are_interpolated_only_where_every_seed_has_data(compare):
    make_run("base", {0: [0, 0], 3: [0.3, 0.9]}, cost=10)
    make_run("a", {0: [0, 0], 2: [0.4, 0.4], 4: [1, 1]}, "trainer.lr=1", cost=10)
    make_run("b", {0: [0, 0], 4: [0.8, 0.8]}, "trainer.lr=1", "seed=1", cost=20)
    out = compare("base", "a", "b", "x=tokens").out
    expected = [(0, 0, 0), (20, 0.3, 0.2), (40, 0.7, 0.4)]
    assert held_out("curves", "B", "tokens", "mean", "lowest_seed") == [pytest.approx(row) for row in expected]
    expected = [(0, 0), (20, 0.3 - 0.4), (30, 0.5 - 0.6)]
    assert held_out("differences", "B", "tokens", "difference") == [pytest.approx(row) for row in expected]
    assert all(
        text in out for text in ("40 to 80", "+0.300", "against A at equal tokens", "B    30 (interpolated)  -0.100")
    )
    assert held_out("differences", "B", "interpolated") == [(0,), (1,), (1,)] and "not measured" in out
    compare("base", "x=time")
    assert held_out("curves", "A", "time") == [(0,), (6,)]


def test_a_point_at_which_both_were_evaluated_is_not_marked(compare):
    make_run("a", {0: [0, 0], 2: [0, 1]})
    make_run("b", {0: [0, 0], 2: [1, 1], 4: [1, 1]}, "trainer.lr=1")
    out = compare("a", "b").out
    assert "at equal steps" in out and "interpolated" not in out


def test_the_advice_fits_the_number_of_seeds(compare, sweep):
    def said(*runs):
        out = compare(*runs).out
        return "when both leave out 0" in out, "run more seeds" in out

    assert [said(sweep), said("sweep/0", "sweep/2"), said("sweep/0")] == [(True, False), (False, True), (False, False)]


def test_pass_at_k_is_that_of_eval_and_is_paired(rlexp, compare):
    tasks = [[1, 0.2, 0.2, 0.2], [0.2] * 4, [0.6, 0.2, None, None]]
    make_run("a", {0: tasks}, "eval.threshold=0.5", command="eval")
    make_run("b", {0: [[1, 0, 0, 0]] * 3}, "model.name=other", command="eval")
    make_run("few", {0: [[1, 0]] * 3}, "model.name=few", command="eval")
    compare("a", "b", "few", "metric=pass@4,eval/pass@2")
    own = results([[Sample(reward=r, correct=r and r >= 0.5) for r in task] for task in tasks], 4)["scores"]
    assert [row["mean"] for row in sheet("results", arm="A")] == [own["pass@4"]["mean"], own["pass@2"]["mean"]]
    found = [(row["mean"], row["difference"]) for row in sheet("results", metric="eval/pass@4")]
    assert found == [(pytest.approx(2 / 3), ""), (1, pytest.approx(1 / 3)), ("", "")]
    assert "no run has recorded it" in rlexp("compare", "a", "metric=pass@8").err


def test_datagen_is_no_arm(rlexp, compare, sweep):
    make_run("data", {}, command="datagen")
    assert "with no training: data" in compare("data", sweep).err
    assert {row["arm"] for row in sheet("runs")} == {"A", "B"}
    alone = rlexp("compare", "data")
    assert alone.status == 2 and "Only training tasks were sampled in data" in alone.err


def test_unscored_episodes_are_counted_and_never_zeros(compare):
    make_run("a", {0: [[1, None], [None, None], [1, 0], 1]}, command="eval")
    make_run("b", {0: [1, 1, 1, None, 0]}, "model.name=other", command="eval")
    make_run("c", {0: [None, None]}, "model.name=down", command="eval", status="failed")
    compare("a", "b", "c")
    columns = ("mean", "tasks", "unscored", "difference", "paired_tasks")
    assert held_out("results", "A", *columns) == [(pytest.approx(2.5 / 3), 3, 3, "", "")]
    assert held_out("results", "B", *columns) == [(0.75, 4, 1, 0.25, 2)]
    assert held_out("results", "C", *columns) == [("", "", 2, "", "")]


def test_a_task_counts_only_if_every_seed_scored_it(compare):
    make_run("a", {0: [1, 0, 0], 1: [1, 0, 1]})
    make_run("b", {0: [1, None, 0], 1: [1, 0, None]}, "seed=1")
    compare("a", "b")
    assert held_out("results", "A", "mean", "tasks", "unscored") == [(0.5, 2, 1)]
    assert held_out("curves", "A", "mean") == [(0.5,), (0.5,)]


def test_unfinished_runs_stand_apart_and_are_named(compare, sweep):
    make_run("crashed", {0: [0, 0, 0, 0]}, "trainer.lr=0.2", "seed=2", status="failed", reason="Out of memory.")
    make_run("live", {0: [0] * 4, 2: [1] * 4}, "trainer.lr=0.3", status="running")
    with open("live/episodes/eval.jsonl", "a") as log:
        log.write(json.dumps(lines("live/episodes/eval.jsonl")[0] | {"step": 3}) + '\n{"step": 3, "en')
    saved = Sweep.read(Path(sweep))
    saved.jobs.append(SweepJob(varied=["trainer.lr=9"], config=config("trainer.lr=9")))
    saved.write(Path(sweep))
    out = compare("crashed", sweep, "live").out
    found = [(row["state"], row["steps"], row["mean"], row["baseline"]) for row in sheet("results", env="sums")]
    assert found == [
        ("failed", 0, 0, "B"),
        ("finished", 4, 0.375, "B"),
        ("finished", 4, 0.875, "B"),
        ("not started", "", "", "B"),
        ("running", 2, 1, "B"),
    ]
    assert "crashed failed, at step 0. Out of memory." in out and "sweep/4 has not started" in out
    assert "live is running or was killed, at step 2" in out


def test_an_evaluation_is_a_level_baseline_for_training(compare, sweep):
    make_run("teacher", {0: [1, 1, 1, 0]}, "trainer.lr=5", command="eval")
    make_run("elsewhere", {0: [1, 1, 1, 1]}, "env.type=other", command="eval")
    out = compare(sweep, "teacher", "elsewhere", "baseline=teacher").out
    assert held_out("differences", "B", "steps", "difference") == [(0, -0.75), (4, 0.125)]
    assert sheet("runs", folder="teacher")[0]["trainer.lr"] == ""
    assert "on other, the baseline shares no scored task with D" in out
    curves = ElementTree.parse("out/chart-1-sums-eval-reward-curves.svg")
    start, end = (point.split(",") for point in list(curves.iter(f"{SVG}polyline"))[2].get("points").split())
    assert start[1] == end[1] and start[0] != end[0]


@pytest.mark.slow
def test_responses_that_were_scored_can_be_compared(rlexp, compare):
    for name, replies in {"a": "12", "b": "11"}.items():
        rows = "".join(f"q{place},1,{reply}\n" for place, reply in enumerate(replies))
        Path(f"{name}.csv").write_text(f"problem,answer,response\n{rows}")
        assert rlexp("score", "env=math", f"input={name}.csv", f"output_dir={name}").status == 0
    compare("a", "b")
    assert held_out("results", "B", "env", "difference", "paired_tasks") == [("math", 0.5, 2)]


def test_only_keys_that_matter_are_shown(compare):
    make_run("a", {0: [1]}, "tracker=none", "reward.type=f1", "reward.lower=true")
    make_run("b", {0: [1]}, "checkpoint.keep=3", "reward.type=exact", "trainer.trl.beta=1")
    make_run("c", {0: [1]}, "reward.type=f1", "reward.lower=true", "eval.every=3")
    out = compare("a", "b", "c").out
    assert list(sheet("runs")[0])[6:] == ["reward.type", "trainer.trl.beta"]
    assert "A has seed 0 more than once" in out and "rewards may not measure the same thing" in out


def test_a_label_has_only_the_keys_that_tell_arms_apart(compare):
    make_run("a", {0: [1]}, "trainer={type:grpo,loss:1,clip:1,scale:1}")
    make_run("b", {0: [1]}, "trainer={type:dapo,loss:2,clip:2,scale:2}")
    compare("a", "b", "baseline=trainer=dapo")
    assert held_out("results", "A", "label", "baseline") == [("trainer.type=grpo", "B")]


@pytest.mark.parametrize("baseline", ["B", "sweep/3", "trainer.lr=2e-1", "trainer.lr=0.2,trainer=grpo"])
def test_ways_to_name_the_baseline(compare, sweep, baseline):
    compare(sweep, f"baseline={baseline}")
    assert held_out("results", "A", "difference") == [(-0.5,)]


def test_other_metrics(compare):
    make_run("a", {0: [0, 0], 12: [1, 0]}, cost=10)
    make_run("b", {0: [0, 0], 12: [1, 1]}, "trainer.lr=1", cost=30)
    compare("a", "b", "metric=[eval/correct,eval/sums/tokens,eval/reward/parts/format,entropy]")
    found = [(row["metric"], row["mean"], row["difference"], row["paired_tasks"]) for row in sheet("results", arm="B")]
    assert found == [
        ("eval/correct", 1, 0.5, 2),
        ("eval/tokens", 30.5, 20, 2),
        ("eval/reward/parts/format", 0.25, 0, 2),
        ("entropy", 30 * 7.5, 20 * 7.5, ""),  # steps 3 to 12
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a sweep's folder"),
        (["missing"], "missing does not exist"),
        (["."], "neither a run nor a sweep"),
        (["sweep", "x=flops"], "'steps', 'tokens' or 'time'"),
        (["sweep", "metric=entropi"], "Did you mean entropy?"),
        (["sweep", "metrik=entropy"], "Did you mean metric?"),
        (["sweep", "baseline=trainer.lr=7"], "fits no arms"),
        (["sweep", "baseline=seed=0"], "fits 2 arms"),
        (["sweep", "output_dir=sweep/sweep.json"], "Cannot write to"),
    ],
)
def test_mistakes_are_explained(rlexp, sweep, words, message):
    result = rlexp("compare", *words)
    assert (result.status, message in result.err, Path("outputs").exists()) == (2, True, False), result.err


def test_a_damaged_log_is_named(rlexp, sweep):
    Path("sweep/1/metrics.jsonl").write_text("nonsense\n")
    result = rlexp("compare", sweep)
    assert result.status == 2 and "sweep/1 is damaged" in result.err


def test_it_replaces_its_own_files_and_no_others(rlexp, compare, sweep):
    compare(sweep)
    assert "neither a run nor a sweep: out" in compare(sweep, "out", "metric=entropy").err
    assert [file.name for file in Path("out").glob("*.svg")] == ["chart-1-entropy-curves.svg"]
    Path("results.csv").write_text("mine")
    assert rlexp("compare", sweep, "output_dir=.").status == 2
    assert Path("results.csv").read_text() == "mine"


@pytest.fixture
def awkward():
    values = [MARKUP, "=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a;=1", "\x1b[2J\x00\n\u202e", -0.5]
    for number, value in enumerate(values):
        tree = config() | {"note": value, "env": {"type": f"=../{MARKUP}"}}
        make_run(f"run{number}", {0: [1, 1], 1: [1, number == 0]}, tree=tree, status="no_signal", reason=str(value))
    return [f"run{number}" for number in range(len(values))]


def test_text_stays_text_in_the_terminal_the_csv_and_the_svg(compare, awkward):
    out = compare(*awkward).out
    assert all(line.isprintable() for line in out.split("\n")) and r"\x1b[2J\x00\n\u202e" in out
    notes = [row["note"] for row in sheet("runs")]
    assert notes[:8] == [MARKUP, "'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "'\t=1", "a;=1"] and notes[9] == -0.5
    assert held_out("results", "B", "env", "difference") == [(f"'=../{MARKUP}", -0.5)]
    for file in sorted(Path("out").glob("chart-1-*.svg")) or pytest.fail("no chart"):
        tree = ElementTree.parse(file).getroot()
        assert MARKUP in "".join(tree.itertext()) and not list(tree.iter(f"{SVG}img"))


def test_charts_show_single_points_keep_spikes_and_skip_nan():
    long = [(x, 9.0 if x == 5003 else x % 3 / 10) for x in range(20_000)]
    series = [Series("long", long), Series("one", [(7, 1), (8, float("nan"))]), Series("none", [])]
    chart = ElementTree.fromstring(line_chart(series, title="t"))
    assert len(next(chart.iter(f"{SVG}polyline")).get("points").split()) <= charts.MOST_POINTS
    assert {"long\nstep 5,003: 9", "one\nstep 7: 1"} <= {title.text for title in chart.iter(f"{SVG}title")}
    assert [group.get("fill") for group in chart.iter(f"{SVG}g")][1:] == ["none", charts.colour(1)]
    assert line_chart([Series("", [(0, float("inf"))])], title="t") == ""


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.03, 0.97], [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ([-12, 31], [-20, -10, 0, 10, 20, 30, 40]),
        ([0, 0], [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ([5e-6, 5e-6], [0, 1e-6, 2e-6, 3e-6, 4e-6, 5e-6]),
    ],
)
def test_ticks_are_round_and_enclose_the_values(values, expected):
    assert charts.ticks(values) == pytest.approx(expected)


@pytest.mark.slow
def test_a_real_sweep(rlexp, compare, toy):
    assert rlexp("-m", *toy, "trainer.lr=1e-4,1e-2", "seed=0,1", "tracker=none").status == 0
    compare("run", "x=tokens")
    assert list(sheet("runs")[0])[6:] == ["trainer.lr"]
    after = [summary(f"run/{job}")["eval"]["after"] for job in range(4)]
    sampled = min(sum(line["tokens"] for line in lines(f"run/{job}/episodes/train.jsonl")) for job in (2, 3))
    expected = (np.mean(after[2:]), np.mean(after[2:]) - np.mean(after[:2]), 16, sampled)
    assert held_out("results", "B", "mean", "difference", "paired_tasks", "tokens") == [pytest.approx(expected)]


# These come last: while Chromium is open, no other test can start an event loop.
def test_the_page_and_the_svg_in_light_and_dark(compare, sweep, visit):  # noqa: F811
    compare(sweep)
    text_colour = "getComputedStyle(document.querySelector('svg.chart text')).fill"
    for file in ("chart-1-sums-eval-reward-difference.svg", "compare.html"):
        light, dark = (visit(Path("out", file), color_scheme=scheme) for scheme in ("light", "dark"))
        reds = [int(page.evaluate(text_colour).removeprefix("rgb(").split(",")[0]) for page in (light, dark)]
        assert reds[0] < 80 and reds[1] > 180
    assert "+0.500" in light.locator("tr", has_text="B trainer.lr=0.2").first.inner_text()
    assert light.locator("svg.chart").first.locator(".band").count() == 2
    light.set_viewport_size({"width": 400, "height": 800})
    assert light.evaluate("document.documentElement.scrollWidth") == 400
    lines_of = "cell => { const r = new Range(); r.selectNodeContents(cell); return r.getClientRects().length }"
    light.set_viewport_size({"width": 250, "height": 800})
    assert light.get_by_role("cell", name="finished").first.evaluate(lines_of) == 1


def test_the_page_states_its_result_links_its_runs_and_can_be_read_on_a_phone(compare, sweep, visit):  # noqa: F811
    for run in Path(sweep).glob("*/summary.json"):
        run.with_name("report.html").write_text("<title>a run</title>")
    compare(sweep)
    page = visit(Path("out/compare.html"), viewport={"width": 390, "height": 800})
    assert "B trainer.lr=0.2 cannot be told from it: +0.500 [-0.150, +1.150]" in page.inner_text("#result")
    assert "The model is " in page.inner_text("body")
    columns = page.locator("tr", has_text="95% over tasks").first.locator("th").all_inner_texts()
    assert len(set(columns)) == len(columns)
    size = "text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a"
    assert page.locator("svg.chart:visible text").first.evaluate(size) >= 10
    links = page.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert set(links) == {run.resolve().as_uri() for run in Path(sweep).glob("*/report.html")} != set()


def test_text_stays_text_in_the_page(compare, awkward, visit):  # noqa: F811
    compare(*awkward)
    page = visit(Path("out/compare.html"))
    assert page.locator("img, script").count() == 0
    for place in (".remarks", ".plain", "h2:has-text('held-out')", "svg.chart"):
        assert MARKUP in page.locator(place).first.text_content()
