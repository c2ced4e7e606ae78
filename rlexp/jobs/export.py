"""A checkpoint as plain weights, or as a PEFT adapter."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt

from rlexp.config.build import class_of, validate
from rlexp.config.grammar import apply
from rlexp.core import files
from rlexp.core.errors import UserError
from rlexp.core.models import Model
from rlexp.core.options import Options
from rlexp.core.waiting import deadline
from rlexp.models import adapters
from rlexp.models.compute import compute
from rlexp.runs import checkpoints, trained_on
from rlexp.runs.folder import read_config, starting_model
from rlexp.runs.model_card import model_card
from rlexp.training.backend import Backend, Job
from rlexp.training.trainer import Trainer


class Export(Options):
    run: str = Field(min_length=1, examples=["RUN_DIR"])
    """A run's folder, or one of its checkpoints."""
    checkpoint: NonNegativeInt | str = "latest"
    """`latest`, `best` or a step."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is that of the model which the run started from."""
    adapter: bool = False
    """Write a run's LoRA adapter, in fp32, in place of the merged model."""
    output_dir: str | None = Field(None, min_length=1)
    """By default, export-STEP in the run's folder."""


async def export(words: Sequence[str]) -> None:
    named = {"run": words[0]} if words and ("=" not in words[0] or os.path.isdir(words[0])) else {}
    if bare := [word for word in words[len(named) :] if "=" not in word]:
        raise UserError(f"Cannot read the argument {bare[0]!r}. Write KEY=VALUE, as in checkpoint=best.")
    options = validate(Export, apply(named, words[len(named) :]), "")
    run = Path(os.path.expanduser(options.run))
    saved = run.resolve() if (run / "progress.json").is_file() else None
    run = saved.parents[1] if saved else run
    read_config(run)
    saved = saved or checkpoints.find(run, options.checkpoint)
    step = checkpoints.step_of(saved)
    folder = Path(
        os.path.expanduser(options.output_dir or run / f"{'adapter' if options.adapter else 'export'}-{step}")
    ).absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Choose another output_dir.")
    if options.adapter and options.dtype not in ("auto", "fp32"):
        raise UserError("An adapter is always written in fp32. Leave out dtype.")
    what = await write_weights(saved, folder, options.dtype, options.adapter)
    print(f"Wrote step {step} to {folder}, {what}.")


async def write_weights(saved: Path, folder: Path, dtype: str = "fp32", as_adapter: bool = False) -> str:
    """Returns what it wrote, in words."""
    tree = read_config(run := saved.parents[1])
    if not checkpoints.step_of(saved):
        raise UserError(f"{run} has no checkpoint after step 0, which is the starting model. Resume it first.")
    # Not the whole config: the user's data and reward need no longer exist.
    backend = validate(class_of("backend", tree["backend"], Backend, "backend"), tree["backend"], "backend")
    trainer = validate(class_of("trainer", tree["trainer"], Trainer, "trainer"), tree["trainer"], "trainer")
    if as_adapter and not trainer.lora_rank:
        raise UserError(f"{run} trained all weights, so it has no adapter. Leave out adapter=true.")
    source = validate(Model, tree["model"], "model")
    job = Job(
        model=starting_model(source, run, trainer.warm_start),
        trainer=trainer,
        temperature=tree["sampler"]["temperature"],
        seed=tree["seed"],
    )
    backend.prepare()
    what = "in fp32"

    async def write(partial: Path) -> None:
        nonlocal what
        await (backend.export_adapter if as_adapter else backend.export)(job, saved, partial)
        if as_adapter:
            what = f"as an adapter for {_name_base(partial, job.model)}"
        elif dtype != "fp32":
            from rlexp.training.casting import cast

            what = f"in {await compute(lambda: cast(partial, source, dtype), 'the export', 'the size of the model')}"
        files.write_text(partial / "README.md", model_card(run, checkpoints.step_of(saved), as_adapter))
        trained_on.write(partial, trained_on.of_run(run))

    try:
        async with deadline(backend.timeout, "The export", "backend.timeout"):
            await checkpoints.write_folder(folder, write)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}. Choose another output_dir.") from error
    finally:
        shutil.rmtree(checkpoints.partial_of(folder), ignore_errors=True)
    return what


def _name_base(folder: Path, base: Model) -> str:
    """The learner may have loaded it from a copy in the cache."""
    if not (file := folder / adapters.CONFIG).exists():
        raise UserError("This back end exports only whole models. Leave out adapter=true.")
    base = adapters.merged(base)
    own = {
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "inference_mode": True,
        "task_type": "CAUSAL_LM",
    }
    files.write_text(file, json.dumps(json.loads(file.read_bytes()) | own, indent=2))
    return base.name
