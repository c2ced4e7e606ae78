"""Episodes as the page gets them: without token ids or repeats, and with each cut marked in place."""

from collections.abc import Iterable, Iterator
from typing import Any

from rlexp.core.errors import counted
from rlexp.core.records import content_text
from rlexp.runs.report.logs import Record

KEPT = ("reason", "extracted", "ending", "advantage")
OF_CALLS = ("role", "continues", "text", "finish", "reward", "advantage", "trained", "tokens", "tool_calls")


def shown(records: Iterable[tuple[int, Record]], limit: int) -> Iterator[tuple[int, Record]]:
    """Of one group. No text has more than `limit` characters, and no list more than a tenth as many entries."""
    most = max(limit // 10, 2)
    first_prompt = None
    for offset, record in records:
        calls = [{"number": number} | call for number, call in enumerate(record.get("calls") or ())]
        if record.get("fate") == "rolled_back":  # what they taught was undone
            calls = [call | {"trained": False} for call in calls]
        episode = {key: _cut(record.get(key), limit) for key in KEPT} | {
            "parts": {_cut(name, limit): value for name, value in list((record.get("parts") or {}).items())[:most]},
            "turns": len(calls),
            "calls": [_call(call, limit) for call in _ends(calls, most)],
        }
        if last := record.get("last_input"):
            episode["last"] = _messages(last, record.get("last_input_lengths"), limit)
        if not calls or record.get("response") != calls[-1].get("text"):
            episode["response"] = _cut(record.get("response"), limit)
        if (prompt := record.get("prompt") or []) != first_prompt:
            episode["prompt"] = _prompt(prompt, limit, most)
            first_prompt = prompt if first_prompt is None else first_prompt
        yield offset, episode


def _call(call: Record, limit: int) -> Record:
    kept = {key: _cut(call[key], limit) for key in ("number", *OF_CALLS) if key in call}
    if call.get("input"):
        kept["inputs"] = _messages(call["input"], call.get("input_lengths"), limit)
    return {"tokens": len(call.get("ids") or ())} | kept


def _messages(joined: str, lengths: str | None, limit: int) -> list[Record]:
    """A log that lacks their lengths cannot tell a message from text that looks like one, so it stays one block."""
    if not lengths:
        return [{"role": "input", "text": _cut(joined, limit)}]
    messages = []
    start = 0
    for length in map(int, lengths.split(",")):
        role, _, content = joined[start : start + length].partition(": ")
        messages.append({"role": role, "content": content})
        start += length + 2
    return _prompt(messages, limit, max(limit // 10, 2))


def _prompt(messages: list[Record], limit: int, most: int) -> list[Record]:
    kept = [{"role": _cut(m.get("role"), limit), "text": _cut(content_text(m), limit)} for m in _ends(messages, most)]
    if (cut := len(messages) - most) > 0:
        kept.insert(most // 2, {"role": "cut", "text": f"⟦{counted(cut, 'message')} cut⟧"})
    return kept


def _ends(entries: list[Record], most: int) -> list[Record]:
    return entries if len(entries) <= most else entries[: most // 2] + entries[most // 2 - most :]


def _cut(value: Any, limit: int) -> Any:
    """The middle goes, as the answer is at the end."""
    if not isinstance(value, str) or len(value) <= limit + 30:
        return value
    return f"{value[: limit // 2]}⟦{len(value) - limit // 2 * 2:,} characters cut⟧{value[-(limit // 2) :]}"
