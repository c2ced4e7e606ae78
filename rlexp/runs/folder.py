"""The run folder: its claim, its config, and the logs that only grow."""

import itertools
import json
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from rlexp.core import files, warnings
from rlexp.core.errors import UserError
from rlexp.core.models import Model
from rlexp.core.records import Episode, Group, Message, content_text
from rlexp.core.secrets import redact

METRICS = "metrics.jsonl"
EPISODES = {"train": "episodes/train.jsonl", "eval": "episodes/eval.jsonl"}
JOURNAL = "replies.sqlite"
SFT = "sft.jsonl"
PAIRS = "preferences.jsonl"
QUEUE = "queue.sqlite"
TRAINED_ON = "trained_on.json"
PILOT = "pilot.jsonl"
WARM_FOLDER = "warm_start"
CONTROL = "control"
LOGS = (METRICS, *EPISODES.values())
OURS = (
    "config.yaml", "summary.json", "scores.jsonl", "sweep.json", "results.json", "report.html", METRICS, "episodes",
    "checkpoints", "model", "provenance", JOURNAL, SFT, PAIRS, QUEUE, f"{QUEUE}-wal", PILOT, WARM_FOLDER,
    TRAINED_ON, CONTROL,
)  # fmt: skip


def new_path(label: str) -> Path:
    """A folder under outputs/ that no other run has, even one that starts in the same second."""
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{label}"
    for attempt in itertools.count():
        path = Path("outputs", f"{stem}_{attempt}" if attempt else stem)
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"Cannot create {path}: {error.strerror}. Set output_dir=FOLDER.") from error
        return path
    raise AssertionError


def check_free(path: Path) -> None:
    existing = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"output_dir={path}: {existing} is not a folder that you can write to. Choose another.")
    if taken := [name for name in OURS if (path / name).exists()]:
        hint = f", or continue it with resume={path}" if {"checkpoints", "sweep.json", JOURNAL} & {*taken} else ""
        raise UserError(f"output_dir={path} already holds {taken[0]}. Choose another output_dir{hint}.")


def clear(path: Path) -> None:
    """Removes what a run wrote, and leaves any file of the user's."""
    for file in (path / name for name in OURS):
        if file.is_dir():
            shutil.rmtree(file)
        file.unlink(missing_ok=True)


def read_config(path: Path) -> dict[str, Any]:
    file = path / "config.yaml"
    try:
        return upgraded(files.checked(yaml.safe_load(file.read_text(encoding="utf-8")), file))
    except OSError:
        raise UserError(f"{path} has no config.yaml. Name the folder of a run; in a sweep, of one job.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{file} is damaged. Restore it.\n{error}") from error


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config spells every key out. One that lacks a newer key is of a run that went without it."""
    newer: dict[str, dict[str, Any]] = {
        "trainer": {"warm_start": 0, "epochs": None, "qlora": False},
        "eval": {"include_trained": True},
    }
    if isinstance(config.get("backend"), dict) and config["backend"].get("type") == "trl":
        newer["backend"] = {"fused_head": True, "compile": True, "sequence_parallel": 1}  # they change only the speed
    for group, keys in newer.items():
        if isinstance(own := config.get(group), dict):
            config = config | {group: own | {key: own.get(key, value) for key, value in keys.items()}}
    return config


def starting_model(model: Model, run: Path, warm_start: int) -> Model:
    """What a run's RL builds on: its adapters, its KL term and its step 0."""
    if not warm_start:
        return model
    return model.model_copy(update={"name": str(run.absolute() / WARM_FOLDER / "model"), "revision": None})


def read_lines(file: Path, start: int = 0) -> Iterator[dict[str, Any]]:
    if file.exists():
        with open(file, "rb") as log:
            log.seek(start)
            yield from (json.loads(line) for line in log if line.endswith(b"\n"))  # a crash tears the last


class RunFolder:
    """Held by one process at a time."""

    def __init__(self, path: Path, *, new: bool, wait: float = 0) -> None:
        self.path = path
        self._lock = FileLock(path / ".lock", timeout=wait)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise UserError(f"{path} is in use by a running rlexp. Stop that, or use another folder.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another output_dir.") from error
        if new:
            check_free(path)

    def keep_warnings(self) -> None:
        warnings.keep_in(self.path / "logs/warnings.log")

    def close(self) -> None:
        self._lock.release()

    def write_config(self, config: dict[str, Any]) -> None:
        text = yaml.safe_dump({"format": files.FORMAT} | config, sort_keys=False, allow_unicode=True)
        files.write_text(self.path / "config.yaml", text)

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        with open(self.path / name, "a", encoding="utf-8", errors="replace") as log:
            log.writelines(map(files.json_line, records))

    def add_episodes(self, groups: list[Group], step: int, trained: Collection[str] = ()) -> list[dict[str, Any]]:
        """Returns their lines. `trained` names the roles whose tokens enter the loss."""
        records = [_record(episode, group, step, trained) for group in groups for episode in group.episodes]
        self.append(EPISODES[groups[0].split], records)
        return records

    def add_pilot(self, groups: list[Group]) -> None:
        """Apart from the run's episodes, as nothing is trained or measured by them."""
        self.append(PILOT, (_record(episode, group, 0, ()) for group in groups for episode in group.episodes))

    def read(self, name: str, start: int = 0) -> Iterator[dict[str, Any]]:
        return read_lines(self.path / name, start)

    def log_lengths(self) -> dict[str, int]:
        """Lengths that are safely on disk."""
        present = [name for name in LOGS if (self.path / name).exists()]
        files.sync(*(self.path / name for name in present))
        return {name: (self.path / name).stat().st_size if name in present else 0 for name in LOGS}

    def roll_back(self, lengths: dict[str, int], attempt: int) -> int:
        """Cuts the logs back to a checkpoint, keeping the later episodes apart. Returns all ever kept so."""
        now = self.log_lengths()
        if short := [name for name in LOGS if now[name] < lengths[name]]:
            raise UserError(f"{self.path / short[0]} is shorter than its checkpoint says. Restore it.")
        kept = self.path / f"episodes/rolled_back-{attempt}.jsonl"
        undone = [record for name in EPISODES.values() for record in self.read(name, lengths[name])]
        if undone and not kept.exists():  # it exists if this very roll-back was interrupted
            files.write_text(kept, "".join(files.json_line(r | {"fate": "rolled_back"}) for r in undone))
        for name in LOGS:
            if lengths[name]:
                os.truncate(self.path / name, lengths[name])
            else:
                (self.path / name).unlink(missing_ok=True)
        return sum(file.read_bytes().count(b"\n") for file in self.path.glob("episodes/rolled_back-*.jsonl"))


def outcome(episode: Episode) -> dict[str, Any]:
    score = episode.score
    return {
        "reward": score.value if score else None,
        "reason": score.reason if score else episode.error,
        "correct": score.correct if score else None,
        "extracted": (score and score.extracted) or "",
        "canonical": (score and score.canonical) or "",
        "parts": score.parts if score else {},
    }


def _record(episode: Episode, group: Group, step: int, trained: Collection[str]) -> dict[str, Any]:
    return {
        "step": step,
        "env": group.source,
        "split": group.split,
        "task_id": episode.task.id,
        "content": " ".join((episode.task.content, *episode.task.aliases)),
        "group_id": group.id,
        "status": episode.status,
        "fate": episode.fate,
        **outcome(episode),
        "advantage": episode.advantage,
        "tokens": episode.tokens,
        "ending": episode.ending,
        "dollars": episode.dollars,
        "latency": episode.latency,
        "ledger": json.dumps(list(map(vars, episode.ledger))) if episode.ledger else "",
        # The report's index reads each line only up to here.
        "prompt": [message | {"content": content_text(message)} for message in episode.task.messages],
        "response": episode.response,
        "calls": list(_calls(episode, trained if episode.fate == "trained" else ())),
        **{f"last_{key}": value for key, value in _joined(episode.last_observation).items()},
    }


def _calls(episode: Episode, trained: Collection[str]) -> Iterator[dict[str, Any]]:
    """A call's `input` is what it adds to the call that it `continues` or, where that is -1, to the prompt."""
    known = [(-1, episode.task.messages)]
    for number, call in enumerate(episode.calls):
        earlier = (entry for entry in reversed(known) if _extends(call.messages, *entry))
        parent, seen = next(earlier, (-1, []))
        new = call.messages[len(seen) + (parent >= 0) :]  # without that call's own reply
        yield {
            "role": call.role,
            "continues": parent,
            **_joined(new),
            "text": call.text,
            "tool_calls": _tool_calls(call.reply),
            "finish": call.finish,
            "trained": call.role in trained,
            "tokens": call.tokens,
            "reward": call.reward,
            "advantage": episode.call_advantages.get(number, 0.0),
            "ids": call.ids,
            "version": min(call.versions, default=-1),
        }
        known.append((number, call.messages))


def _joined(messages: list[Message]) -> dict[str, str]:
    """With each message's length, as its own text may look like the start of another. Text keeps the columns alike."""
    texts = [redact(f"{message['role']}: {content_text(message)}") for message in messages]
    return {"input": "\n\n".join(texts), "input_lengths": ",".join(str(len(text)) for text in texts)}


def _tool_calls(reply: Message) -> str:
    """As text, so that every line has the same columns."""
    calls = reply.get("tool_calls")
    return json.dumps([call["function"] for call in calls], ensure_ascii=False) if calls else ""


def _extends(messages: list[Message], number: int, earlier: list[Message]) -> bool:
    replied = [message["role"] for message in messages[len(earlier) : len(earlier) + 1]] == ["assistant"]
    return (replied or number < 0) and messages[: len(earlier)] == earlier
