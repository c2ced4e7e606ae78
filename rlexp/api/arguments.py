"""A caller's functions and rows, as overrides."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlexp.config import live
from rlexp.config.code import is_code
from rlexp.config.grammar import key_of, quoted, value_of
from rlexp.config.tree import texts
from rlexp.core.errors import UserError, describe, shorten
from rlexp.plan.overrides import resumed_folder
from rlexp.runs.folder import read_config
from rlexp.runs.trained_on import run_of

# Beside the runs, which need the rows to resume.
DATA = Path("outputs/data")


def as_overrides(
    overrides: Sequence[str], reward: Any, dataset: Any, eval_dataset: Any, evaluates: bool = False
) -> list[str]:
    if wrong := [word for word in overrides if not isinstance(word, str)]:
        raise UserError(f'{shorten(repr(wrong[0]), 60)} is no override. Pass each as text, as in "trainer.steps=10".')
    keys = set(map(key_of, overrides))
    if isinstance(dataset, Mapping) and "train" in dataset and hasattr(dataset["train"], "column_names"):
        held_out = next((dataset[name] for name in ("test", "validation", "eval") if name in dataset), None)
        eval_dataset = held_out if eval_dataset is None else eval_dataset
        dataset = dataset["train"]
    words = [] if reward is None else _reward(reward)
    for key, name, rows in (("env.path", "dataset", dataset), ("env.eval_path", "eval_dataset", eval_dataset)):
        if rows is not None:
            words.append(f"{key}={quoted(str(_stored(rows, name)))}")
    if twice := keys & set(map(key_of, words)):
        raise UserError(f"{min(twice)} is given twice: as an override, and as an argument. Leave one out.")
    if "resume" in keys:  # its config names the reward already
        words = [word for word in words if not key_of(word).startswith("reward")]
        if reward is not None and (run := resumed_folder(overrides)):
            _pass_again(reward, run)
    elif dataset is not None and not keys & {"env", "experiment", "fork"} and not (evaluates and _is_run(overrides)):
        words.insert(0, "env=dataset")
    return [*words, *overrides]


def _is_run(overrides: Sequence[str]) -> bool:
    """Whether the model is that of a run on rows, whose environment then reads the new ones."""
    names = [str(value_of(word)) for word in overrides if key_of(word) == "model.name"]
    return bool(names and (run := run_of(names[-1])) and read_config(run)["env"].get("path"))


def _named(reward: Any) -> dict[str, Any]:
    functions = list(reward) if isinstance(reward, list | tuple) else [reward]
    if not functions or not all(map(callable, functions)):
        raise UserError('reward takes a function or a list of them. Name any other as an override: "reward=NAME".')
    named: dict[str, Any] = {}
    for function in functions:
        name = live.name_of(function)
        named[f"{name}_{len(named) + 1}" if name in named else name] = function
    return named


def _pass_again(reward: Any, run: Path) -> None:
    """By name, as one may be mended before a resume."""
    values = (text.value for text in texts(read_config(run)["reward"]))
    saved = {live.name_in(spec): spec for spec in values if is_code(spec)}
    for name, function in _named(reward).items():
        if name not in saved:
            raise UserError(f"{run} was not rewarded by {name}, and a resume cannot change that. Use fork={run}.")
        if live.is_live(saved[name]):
            live.put(saved[name], function)


def _reward(reward: Any) -> list[str]:
    specs = {name: live.spec_for(function, name) for name, function in _named(reward).items()}
    if not isinstance(reward, list | tuple):
        return [f"reward={quoted(spec)}" for spec in specs.values()]
    return ["reward=weighted", *(f"reward.terms.{name}.type={quoted(spec)}" for name, spec in specs.items())]


def _stored(rows: Any, name: str) -> Path:
    """A Parquet file that is named after its content, so that equal rows give equal configs."""
    import datasets
    import pandas
    import pyarrow
    from pyarrow import parquet

    try:
        if isinstance(rows, datasets.Dataset):
            table = rows.with_format("arrow")[:]
        elif isinstance(rows, pandas.DataFrame):
            table = pyarrow.Table.from_pandas(rows, preserve_index=False)
        elif isinstance(rows, list):
            table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
        else:
            raise UserError(
                f"{name} is a {type(rows).__name__}. Pass a datasets.Dataset, a data frame or a list of dicts. "
                'For a file or a hub id, use the override "env.path=…".'
            )
        content = io.BytesIO()
        parquet.write_table(table.replace_schema_metadata().combine_chunks(), content)
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        raise UserError(f"{name} cannot be stored: {shorten(describe(error))}. Give each column one type.") from error
    file = DATA.absolute() / f"{hashlib.sha256(content.getbuffer()).hexdigest()[:16]}.parquet"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial")
        partial.write_bytes(content.getbuffer())
        partial.replace(file)
    return file
