"""Scores and episodes, for the terminal."""

import textwrap
from itertools import dropwhile, zip_longest
from typing import Any

from rlexp.core.errors import counted, printable, shorten
from rlexp.core.records import Group, Message, content_text
from rlexp.rollout.evaluation import Evaluation
from rlexp.rollout.source_spec import SourceSpec
from rlexp.runs.stats import Estimate
from rlexp.runs.summary import Summary

SHOWN_CHARS = 1500


def describe_evaluation(evaluation: Evaluation, spec: SourceSpec) -> str:
    kind = {"all": "task", "held_out": "held-out task", "train": "training task"}[spec.eval_options.split]
    samples = counted(evaluation.samples, "sample")
    each = f"{samples} of up to {evaluation.limit.tokens} tokens, at temperature {spec.eval_sampler.temperature:g}"
    each += "".join(f", {key} {value:g}" for key in ("top_p", "top_k") if (value := getattr(spec.eval_sampler, key)))
    left_out = f"; {evaluation.trained_on} that the model was trained on are left out" if evaluation.trained_on else ""
    return f"{evaluation.name}: {counted(len(evaluation.tasks), kind)} × {each}{left_out}"


def describe_results(summary: Summary) -> str:
    lines = [line for name, found in summary.results.items() for line in _result(name, found)]
    return "\n".join([*lines, "", *(_usage(name, usage) for name, usage in summary.usage.items() if usage["requests"])])


def _result(name: str, found: dict[str, Any]) -> list[str]:
    totals = [counted(found[f"{noun}s"], noun) for noun in ("task", "episode", "error")]
    counts = f"{', '.join(totals)}, {found['cut_off']} cut off"
    if found.get("trained_on"):
        counts += f"; {found['trained_on']} more tasks were trained on, and are left out"
    columns = ["scores", "errors_as_wrong"] if found["errors"] else ["scores"]
    rows = [["", "without errors", "errors as wrong"] if found["errors"] else ["", "mean [95% interval]"]]
    for score in found["errors_as_wrong"]:
        rows.append([score, *(str(Estimate(**found[c][score])) if score in found[c] else "-" for c in columns)])
    rows += [[f"part {part}", f"{mean:.3f}"] for part, mean in found["parts"].items()]
    width = max(len(row[0]) for row in rows)
    table = [f"  {row[0]:<{width}}  {''.join(f'{cell:<26}' for cell in row[1:])}".rstrip() for row in rows]
    if found["parts"] and found["cut_off"]:
        table.append("  The parts leave out episodes that earned 0 for being cut off.")
    return ["", f"{name}: {counts}", *table]


def _usage(name: str, usage: dict[str, Any]) -> str:
    return (
        f"{name}: {usage['requests']:,} replies, {usage['prompt_tokens']:,} prompt and {usage['reply_tokens']:,} "
        "reply tokens"
        + (f", {usage['retries']:,} retries" if usage["retries"] else "")
        + ("" if usage["cost"] is None else f", cost {usage['cost']:.4f}")
        + (f"; the server counted no tokens for {usage['unmetered']:,} replies" if usage["unmetered"] else "")
    )


def describe_group(group: Group) -> str:
    task = group.episodes[0].task
    lines = ["", f"=== {group.source}, {task.label}", *map(_message, task.messages)]
    for number, episode in enumerate(group.episodes, 1):
        score = episode.score
        verdict = (
            f"reward {score.value:g}, {episode.status}: {score.reason}" if score else f"no reward: {episode.error}"
        )
        lines.append(f"--- episode {number}: {shorten(verdict.removesuffix(': '), SHOWN_CHARS)}")
        seen = task.messages
        for call in episode.calls:
            new = dropwhile(lambda pair: pair[0] == pair[1], zip_longest(call.messages, seen))
            lines += [_message(message) for message, _ in new if message and message["role"] != "assistant"]
            lines.append(_block(call.role, call.text))
            made = [one["function"] for one in call.reply.get("tool_calls", ())] if not call.ids else []
            lines += [_block("calls", f"{one['name']}({one['arguments']})") for one in made]
            seen = call.messages
        if episode.response and not episode.calls:
            lines.append(_block("response", episode.response))
    return printable("\n".join(lines))


def _message(message: Message) -> str:
    return _block(message["role"], content_text(message))


def _block(who: str, text: str) -> str:
    return f"{who:>10}: {textwrap.indent(shorten(text, SHOWN_CHARS), ' ' * 12).lstrip()}"
