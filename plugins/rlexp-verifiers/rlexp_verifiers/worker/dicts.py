"""What verifiers 0.1.10 needs beyond `states`."""

from functools import wraps
from typing import Any

import verifiers as vf
from openai.types.chat import ChatCompletion

_ask = vf.Environment.get_model_response


@wraps(_ask)
async def _ask_allowing_nothing(*args: Any, **options: Any) -> Any:
    """The library fails a rollout with an empty reply, by which a model could escape a bad score."""
    try:
        return await _ask(*args, **options)
    except vf.EmptyModelResponseError:
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": ""}}
        return ChatCompletion.construct(id="0", object="chat.completion", created=0, model="policy", choices=[choice])


def allow_empty_replies() -> None:
    vf.Environment.get_model_response = _ask_allowing_nothing
