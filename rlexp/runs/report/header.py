"""The top of the page, as HTML: which run it is, how it stands, its verdict and its warnings."""

import re
import time
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

from rlexp.core.errors import UserError, counted, shorten
from rlexp.core.seeds import digest
from rlexp.runs.folder import METRICS, WARM_FOLDER
from rlexp.runs.report import logs
from rlexp.runs.report.logs import Record
from rlexp.runs.verdict import verdict_of, wording

QUIET_SECONDS = 300
MOST_WARNINGS = 100
TONES = {"improved": "good", "worse": "bad", "collapsed": "bad", "unknown": "muted"}


def read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""


def text(value: Any, limit: int = 100) -> str:
    return escape(shorten(str(value), limit))


def _summary(run: Path) -> Record:
    return logs.parse(read(run / "summary.json"))


def title(run: Path) -> str:
    """A sweep's job is named after what is varied."""
    summary = _summary(run)
    folder = run.resolve()
    name = str(summary.get("name") or folder.name)
    return f"{folder.parent.name}/{folder.name}: {name}" if summary.get("sweep") and name != folder.name else name


def identity(run: Path) -> str:
    """By which a live page notices that its port now serves another run."""
    return digest(str(run.resolve()), _summary(run).get("id"))


def last_written(run: Path) -> float:
    times = [0.0]
    written = ("summary.json", METRICS, f"{WARM_FOLDER}/{METRICS}", "logs/warnings.log")
    for file in (*(run / name for name in written), *logs.episode_logs(run).values()):
        with suppress(OSError):
            times.append(file.stat().st_mtime)
    return max(times)


def status(run: Path) -> str:
    """A killed run stays `running`. Only its silence tells: a test of its lock could turn a resume away."""
    summary = _summary(run)
    state = summary.get("status", "unknown")
    note = summary.get("reason", "")
    tone = {"done": "muted", "running": "live", "failed": "bad", "collapsed": "bad"}.get(state, "warn")
    if state == "running" and (quiet := time.time() - last_written(run)) > QUIET_SECONDS:
        tone = "warn"
        note = f"Nothing was written for {quiet / 60:,.0f} minutes. The run may have been killed."
    if state == "done" and summary.get("command") == "train" and not (summary.get("episodes") or {}).get("trained"):
        tone = "warn"
        note = "No step had signal, so nothing was trained."
    return f'<span class="tag {tone}">{text(state)}</span> <span class="muted">{text(note, 1000)}</span>'


def parts(run: Path, summary: Record, tree: Record) -> dict[str, str]:
    """By the id of its element."""
    return {
        "facts": _facts(summary, tree),
        "verdict": _verdict(run, summary),
        "warnings": _warnings(run),
        "chosen": _chosen(summary),
    }


def _facts(summary: Record, tree: Record) -> str:
    facts = {"command": summary.get("command") != "train" and summary.get("command")}
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # the page is most needed when a run is broken
        facts["model"] = "/".join(tree["model"]["name"].split("/")[-2:])
        env = tree["env"].get("alias") or tree["env"]["type"]
        facts["env"] = ", ".join(summary.get("results") or tree.get("sources") or ()) or env
        facts["reward"] = str(tree["reward"].get("function") or tree["reward"]["type"]).rpartition("/")[2]
        if summary.get("command") == "train":
            trainer = tree["trainer"]
            kinds = [trainer["type"]] if trainer["type"] != "grpo" else [trainer["advantage"], trainer["loss"]]
            facts["trainer"] = ", ".join(kind.rpartition("/")[2] for kind in kinds if kind != "ppo")
            facts["rate"] = f"{trainer['lr']:g}"
            facts["step"] = f"{summary.get('steps', 0)} of {trainer['steps']}"
        facts["seed"] = str(tree["seed"])
        if parent := summary.get("parent"):
            facts["forked from"] = f"{Path(parent['run']).name}:{parent['step']}"
    return "".join(f"<span>{name} <b>{text(value, 70)}</b></span>" for name, value in facts.items() if value)


def _verdict(run: Path, summary: Record) -> str:
    try:
        verdict = verdict_of(run, summary) if summary else None
    except (UserError, LookupError, TypeError, ValueError):
        return '<p class="muted">There is no verdict, as the config or the logs cannot be read.</p>'
    if not verdict:
        return ""
    outcome, *others = map(escape, wording.sentences(verdict))
    so_far = "So far: " if summary.get("status") == "running" else ""
    found = [
        f'<div class="finding"><p><b>{wording.TITLES[finding["kind"]]}.</b> {escape(finding["evidence"])} '
        f"{escape(wording.advice(finding))}</p>"
        + "".join(f"<pre>{escape(sample) or '<i>(empty)</i>'}</pre>" for sample in finding["samples"])
        + "</div>"
        for finding in verdict["findings"]
    ]
    tone = TONES.get(verdict["outcome"], "warn")
    said = f"<p><b>{so_far}{outcome}</b> <span>{' '.join(others)}</span></p>"
    return f'<div class="card {tone}">{said}{"".join(found)}</div>'


def _warnings(run: Path) -> str:
    """Each starts with its time, and may go on for more lines."""
    entries = re.split(r"(?m)^\d{4}-\d\d-\d\dT\S+ ", read(run / "logs/warnings.log").decode(errors="replace"))[1:]
    if not (kinds := list(dict.fromkeys(entry.strip() for entry in entries))):
        return ""
    items = "".join(f"<li>{text(entry, 2000)}</li>" for entry in kinds[-MOST_WARNINGS:])
    count = counted(len(kinds), "warning")
    return f'<details><summary class="warn">{count}</summary><ul class="card">{items}</ul></details>'


def _chosen(summary: Record) -> str:
    given = "".join(f"<code>{text(word, 200)}</code> " for word in summary.get("chosen") or ())
    derived = "".join(
        f"<tr><td><code>{text(key)}={text(own['value'])}</code></td><td>{text(own['reason'], 200)}</td></tr>"
        for key, own in (summary.get("derived") or {}).items()
    )
    tables = f"<p>{given}</p>" + (f"<table><tr><th>Derived</th><th>Why</th></tr>{derived}</table>" if derived else "")
    return f'<div class="card">{tables}</div>' if given or derived else ""
