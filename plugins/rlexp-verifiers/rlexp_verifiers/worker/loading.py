"""Loads an environment, with the adapter for the release that is installed. Each imports only under its own."""

import gc
import importlib
import re
from importlib.metadata import version
from typing import Any

from rlexp_verifiers.shared import Json
from rlexp_verifiers.worker import nltk_data
from rlexp_verifiers.worker.base import Adapter, Note


def load(generation: str, module: str, args: Json, most: int | None, note: Note) -> Adapter:
    nltk_data.download_only_what_is_missing()
    if generation == "v1":
        return _imported("v1").V1(module, args, most, note)
    release = [int(number) for number in re.findall(r"\d+", version("verifiers"))]
    if release < [0, 1, 8]:
        kind = _imported("old").Old
    elif release < [0, 1, 11]:
        _imported("dicts").allow_empty_replies()
        kind = _imported("states").StateAdapter
    else:
        kind = _imported("classic").Classic
    env = importlib.import_module("verifiers").load_environment(module, **args)
    if hasattr(env, "apply_controls"):
        kind = _imported("harnessed").Harnessed
    return kind(env, most, note)


def _imported(name: str) -> Any:
    """The library makes thousands of classes that never become garbage. Searching them slows the start and the exit."""
    gc.disable()
    module = importlib.import_module(f"rlexp_verifiers.worker.{name}")
    gc.freeze()
    gc.enable()
    return module
