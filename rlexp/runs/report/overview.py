"""All of the page but the rollouts, as HTML: status, scores, curves, fates and config."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from html import escape
from itertools import takewhile
from pathlib import Path
from statistics import fmean

import yaml

from rlexp.core.errors import shorten
from rlexp.core.records import LIMITED
from rlexp.runs.charts import Series, line_chart
from rlexp.runs.folder import EPISODES, METRICS, PAIRS, SFT, WARM_FOLDER
from rlexp.runs.report import header, logs
from rlexp.runs.report.header import read, text
from rlexp.runs.report.logs import Record

Curves = dict[str, dict[int, float]]
# title → legend → metric
MAIN = {
    "Tokens an episode": {"training": "tokens/mean", "held-out": "eval/tokens"},
    "Entropy": {"trained tokens": "entropy", "sampled": "entropy/sampled"},
    "Seconds a step": {"all": "time/step", "sample": "time/sample", "update": "time/update"},
}
MORE = {
    "Share of groups": {"usable": "groups/usable", "all right": "groups/all_right", "all wrong": "groups/all_wrong"},
    "Share cut off": {"training": "truncated", "held-out": "eval/truncated"},
    "Turns an episode": {"training": "turns/mean", "held-out": "eval/turns"},
    "KL": {"to the start": "kl/reference", "to the sampler": "kl/sampler"},
    "Gradient norm": {"": "grad_norm"},
    "Logprob gap": {"mean": "logprob_gap/mean", "max": "logprob_gap/max"},
    "Tokens a second": {"": "tokens/per_second"},
}
# These bound the page whatever the run holds.
MOST_SERIES = 12
MOST_ROWS = 200
MOST_COLUMNS = 24
MOST_CONFIG = 100_000
# As many as fit in a window of 1,300 pixels. The rest go in further tables.
SCORES_A_TABLE = 7


def parts(run: Path) -> dict[str, str]:
    """HTML by the id of its element in report.html. All text in it is escaped."""
    summary = logs.parse(read(run / "summary.json"))
    config = read(run / "config.yaml").decode(errors="replace")
    tree = _tree(config)
    curves = _curves(run, summary)
    for key, point in _first_evaluation(run, summary, tree).items():
        curves[key] = point | curves.get(key, {})
    rewards = {"training": "reward/mean", "held-out": "eval/reward"}
    rewards |= {key.split("/")[1]: key for key in curves if key.count("/") == 2 and key.endswith("/reward")}
    named = {"Reward parts": "reward/parts/", "Episodes by fate": "episodes/"}
    more = {title: {k.removeprefix(p): k for k in curves if k.startswith(p)} for title, p in named.items()} | MORE
    main = {"Reward": rewards} | MAIN
    loss = {"Loss": {"": "loss"}}
    if isinstance(trainer := tree.get("trainer"), dict) and trainer.get("loss") == "sft":
        main = loss | main
    else:  # a policy gradient's loss says little about progress
        more |= loss
    return {
        **header.parts(run, summary, tree),
        "scores": _stages(summary) + _tables(run, summary),
        "curves": _charts(main, curves)
        + _charts({"Loss of the warm start": {"": "loss"}}, _curves(run / WARM_FOLDER, {})),
        "more-curves": _charts(more, curves),
        "fates": _fates(summary.get("episodes") or {}),
        "config": escape(shorten(config, MOST_CONFIG)),
    }


def _curves(run: Path, summary: Record) -> Curves:
    curves: Curves = defaultdict(dict)
    steps = []
    for record in map(logs.parse, read(run / METRICS).split(b"\n")):
        if (step := record.pop("step", None)) is not None:
            steps.append(step)
            for key, value in record.items():
                curves[key][step] = value
    for key, curve in (summary.get("curves") or {}).items():
        curves[key] |= {int(step): value for step, value in curve.items()}
    for key in (key for key in curves if key.startswith("episodes/")):  # a step logs only the fates that it had
        curves[key] = dict.fromkeys(steps, 0) | curves[key]
    return dict(curves)


def _first_evaluation(run: Path, summary: Record, tree: Record) -> Curves:
    """It comes before any step, so it has no line among the metrics."""
    if summary.get("command") != "train" or tree.get("sources") or not (run / EPISODES["eval"]).exists():
        return {}
    start = (summary.get("parent") or {}).get("step", 0)
    with open(run / EPISODES["eval"], "rb") as log:
        found = filter(None, (logs.head_of(*entry) for entry in logs.lines(log)))
        heads = list(takewhile(lambda head: head.step == start, found))
    if not (heads := [head for head in heads if head.env == heads[0].env]):
        return {}
    means = {"truncated": fmean(head.status in LIMITED for head in heads), "tokens": fmean(h.tokens for h in heads)}
    return {f"eval/{name}": {start: mean} for name, mean in means.items()}


def _charts(charts: dict[str, dict[str, str]], curves: Curves) -> str:
    cards = []
    for title, keys in charts.items():
        present = [(name, curves[key]) for name, key in keys.items() if key in curves]
        series = [
            Series(shorten(name, 60), [point for point in curve.items() if isinstance(point[1], int | float)])
            for name, curve in present[:MOST_SERIES]
        ]
        heading = title + (f" ({MOST_SERIES} of {len(present)})" if len(present) > MOST_SERIES else "")
        cards.append(line_chart(series, title=heading, width=340, height=165))
    return "".join(f'<div class="card">{card}</div>' for card in cards if card)


def _tree(config: str) -> Record:
    with suppress(yaml.YAMLError):
        if isinstance(tree := yaml.safe_load(config), dict):
            return tree
    return {}


def _stages(summary: Record) -> str:
    if not (warm := summary.get("warm_start")):
        return ""

    def row(name: str, steps: int | None, before: float | None, after: float | None) -> list[str]:
        rewards = ["–" if reward is None else f"{reward:.3f}" for reward in (before, after)]
        gain = "–" if before is None or after is None else f"<b>{after - before:+.3f}</b>"
        return [name, "under way" if steps is None else text(steps), *rewards, gain]

    curve = (summary.get("curves") or {}).get("eval/reward") or {}
    latest = curve[max(curve, key=int)] if len(curve) > 1 else None
    rows = [
        row("Warm start (supervised)", warm["steps"], warm["before"], warm["after"]),
        row("RL", summary.get("steps", 0), warm["after"], latest),
    ]
    note = "Step 0 of the curves and rollouts below is the end of the warm start."
    return _table("Stage", ["steps", "held-out before", "held-out after", "gain"], rows, note)


def _fates(counts: dict[str, int]) -> str:
    in_order = sorted(counts, key=lambda fate: (fate != "trained", fate))  # not by count, or live buttons would swap
    ranked = [(text(fate), int(counts[fate])) for fate in in_order if counts[fate]]
    bar = "".join(f'<i data-fate="{fate}" style="flex:{count}" title="{fate}"></i>' for fate, count in ranked)
    keys = "".join(f'<button data-fate="{fate}"><b>{count:,}</b> {fate}</button>' for fate, count in ranked)
    return f'<div class="bar">{bar}</div>{keys}' if ranked else ""


def _table(title: str, columns: Iterable[str], rows: Sequence[Iterable[str]], note: str = "") -> str:
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows[:MOST_ROWS])
    note += f" summary.json has all {len(rows)} rows." if len(rows) > MOST_ROWS else ""
    head = "".join(f"<th>{text(column)}</th>" for column in (title, *columns))
    return f'<div class="card"><table><tr>{head}</tr>{body}</table><p class="muted">{note}</p></div>' if rows else ""


def _estimate(found: Record | None) -> str:
    if not found or found["mean"] is None:
        return "–"
    interval = "" if found["low"] is None else f' <span class="muted">[{found["low"]:.3f}, {found["high"]:.3f}]</span>'
    return f"<b>{found['mean']:.3f}</b>{interval}"


def _tables(run: Path, summary: Record) -> str:
    results = summary.get("results") or {}
    usage = summary.get("usage") or {}
    if summary.get("status") != "running":
        return (_data(run) if summary.get("command") == "datagen" else "") + _scores(results) + _usage(usage)
    used = _usage({name: own for name, own in usage.items() if own.get("requests")})
    if results and not any(result["tasks"] for result in results.values()):
        return f'<div class="card"><p class="muted">Running. There are no scores yet.</p></div>{used}'
    return _scores(results, "Still running: these are of the tasks that had finished at the last count. ") + used


def _data(run: Path) -> str:
    rows = []
    for name in (SFT, PAIRS):
        try:
            with open(run / name, "rb") as file:
                rows.append([name, f"<b>{sum(1 for _ in file):,}</b>"])
        except FileNotFoundError:
            rows.append([name, "none, so there is no file"])
    return _table("Data", ["rows written"], rows)


def _scores(results: dict[str, Record], caveat: str = "") -> str:
    kinds = ("scores", "errors_as_wrong")
    keys = list({key: None for result in results.values() for kind in kinds for key in result[kind]})[:MOST_COLUMNS]
    note = "Means with 95% intervals over tasks. An error is an episode that could not be scored, and is left out."
    tables = []
    for start in range(0, max(len(keys), 1), SCORES_A_TABLE):
        own = keys[start : start + SCORES_A_TABLE]
        counts = [] if start else ["tasks × samples", "errors", "cut off"]
        rows = [row for env, result in results.items() for row in _score_rows(env, result, own, counted=not start)]
        tables.append(_table("Environment", [*counts, *own], rows, "" if start else caveat + note))
    return "".join(tables)


def _score_rows(env: str, result: Record, keys: list[str], *, counted: bool) -> Iterator[list[str]]:
    counts = _counts(result) if counted else []
    yield [text(env), *counts, *(_estimate(result["scores"].get(key)) for key in keys)]
    if result["errors"]:
        wrong = (_estimate(result["errors_as_wrong"].get(key)) for key in keys)
        yield ['<span class="muted">↳ errors as wrong</span>', *[""] * len(counts), *wrong]


def _counts(result: Record) -> list[str]:
    if not result["tasks"]:
        return ["none finished", "–", "–"]
    errors = f'<b class="bad">{result["errors"]:,}</b>' if result["errors"] else "0"
    return [f"{result['tasks']:,} × {result['samples']}", errors, f"{result['cut_off']:,}"]


def _usage(usage: dict[str, Record]) -> str:
    keys = ("requests", "retries", "prompt_tokens", "reply_tokens", "unmetered")
    rows = [
        [text(name), *(f"{used.get(key, 0):,}" for key in keys), _cost(used.get("cost"))]
        for name, used in usage.items()
    ]
    return _table("Usage", [*(key.replace("_", " ") for key in keys), "cost"], rows)


def _cost(cost: float | None) -> str:
    return "–" if cost is None else f"{cost:,.4f}"
