"""The keys that belong to no config group."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rlexp.core.options import Derived, GroupSize, Options
from rlexp.envs.retrieval.settings import Retrieval
from rlexp.rollout.mix import MixSettings
from rlexp.rollout.source_spec import EvalOptions
from rlexp.serving.settings import GatewaySettings, Serve

Command = Literal["train", "score", "eval", "rollout", "datagen", "check", "serve"]
# These sample episodes, and train nothing.
SAMPLING = ("eval", "rollout", "datagen")


class Eval(EvalOptions):
    every: Annotated[NonNegativeInt, Derived] = 20
    """Steps between evaluations. With 0, only before and after training."""
    # `plan/entries.py` reads each entry, against `EvalOptions`.
    envs: list[dict[str, Any]] = []
    """Other environments to evaluate on, as in [gsm8k,{env:math,path:aime.jsonl,samples:8}]."""
    only_envs: bool = False
    """For `eval` and `rollout`: leave out `env` itself. True if eval.envs is given and `env` is not."""
    threshold: float | None = None
    """The reward from which an episode is right. By default the reward says."""
    include_trained: bool = False
    """Also score the tasks that the model was trained on. True if you give eval.split=all."""


class Datagen(Options):
    tasks: PositiveInt | Literal["all"] = 256
    """Training tasks to sample. None is a held-out one."""
    samples: GroupSize = 4
    """Episodes of each task."""
    threshold: float | None = None
    """The least reward of an episode that is kept. By default it must be right, or else earn 1."""
    best: PositiveInt = 1
    """Different episodes kept of each task, the highest reward first."""
    pairs: NonNegativeInt = 1
    """Preference pairs of each task."""
    margin: NonNegativeFloat = 0
    """A chosen episode beats the rejected one by more than this."""


class Check(Options):
    tasks: int = Field(default=32, ge=2, le=100_000)
    """Tasks whose rewards are tried, of both splits together."""
    model: bool = False
    """Also sample the model, to see whether it would learn. True if you name a model or a sampler."""


class Checkpoint(Options):
    every: NonNegativeInt = 20
    """Steps between checkpoints. With 0, only when the run stops."""
    keep: PositiveInt | Literal["all"] = 1
    """How many of the latest to keep."""
    best: bool | str | None = None
    """Also keep the one with the highest held-out reward, as by default. True also asks for more evaluations, and a
    name from sources or eval.envs ranks by that."""


class StopRules(Options):
    """What ends a run before its last step."""

    target: float | None = None
    """A held-out reward that is enough."""
    plateau: PositiveInt | None = None
    """Evaluations in a row that do not beat the best one by `min_gain`."""
    min_gain: NonNegativeFloat = 0
    """Of held-out reward, for `plateau`."""
    minutes: PositiveFloat | None = None
    """Of steps, evaluations and checkpoints, over all resumes."""
    tokens: PositiveInt | None = None
    """Sampled in training."""
    on_collapse: Literal["stop", "rewind", "continue"] = "stop"
    """`rewind` goes back to the best checkpoint with a fifth of the rate, three times at most."""


class Stage(Options):
    """What changes in the course of a run. What a stage leaves out stays as it was."""

    after: PositiveInt
    """The steps that are done when it starts."""
    max_tokens: PositiveInt | None = None
    tasks_per_step: PositiveInt | None = None
    group_size: PositiveInt | None = None
    mask_truncated: bool | None = None


class RunOptions(Options):
    command: Command = "train"
    """The command that made the run. It is not set by hand."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the order of tasks and every sampled token, but not which tasks are held out."""
    output_dir: str | None = Field(None, min_length=1)
    """The run folder. By default, a new one under outputs/."""
    resume: str | None = Field(None, min_length=1)
    """The folder of a run or a sweep, to continue it."""
    fork: str | None = Field(None, min_length=1)
    """RUN or RUN:STEP, for a new run that goes on from that checkpoint with its optimizer and its settings."""
    against: str | None = Field(None, min_length=1)
    """For `rlexp eval`: another model to compare with, or `start` for the one that the model's run started from."""
    control: bool = False
    """Afterwards, train the same run on shuffled rewards, so that the verdict can say what the reward has added."""
    name: str | None = Field(None, min_length=1)
    """The run's name in trackers and reports. By default, that of its folder."""
    tags: dict[str, str] = {}
    """Labels for the trackers, as in {idea: longer_replies}."""
    variables: dict[str, Any] = {}
    """A record of the keys that you added for interpolations. It is not set by hand."""
    hydra: dict[str, Any] = {}
    """Those of Hydra's keys that act on a job's process."""
    dry_run: bool = False
    """Check everything and print the plan, without loading weights."""
    input: str | None = None
    """For `rlexp score`: a file whose rows hold a task's fields and `response`."""
    tracker: list[Literal["mlflow", "wandb", "tensorboard"]] = ["mlflow"]
    """Where metrics are copied: any of mlflow, wandb and tensorboard, or none."""
    sources: dict[str, Any] = {}
    """Several environments in place of `env`, as in {gsm8k:3,countdown:1}."""
    stages: list[Stage] = []
    """Later values of sampler.max_tokens and of the batch, as in [{after:500,max_tokens:16384,group_size:16}]."""
    mix: MixSettings = MixSettings()
    isolate: bool = False
    """Run each source's episodes in a process of their own, which is restarted when it dies."""
    serve: Serve = Serve()
    eval: Eval = Eval()
    datagen: Datagen = Datagen()
    check: Check = Check()
    models: dict[str, Any] = {}
    """Other models by name, such as a judge or a teacher: models.judge.base_url=URL models.judge.name=MODEL."""
    retrieval: Retrieval = Retrieval()
    checkpoint: Checkpoint = Checkpoint()
    stop: StopRules = StopRules()
    gateway: GatewaySettings = GatewaySettings()

    @field_validator("tracker", mode="before")
    @classmethod
    def _as_list(cls, names: Any) -> Any:
        names = names if isinstance(names, list) else [names]
        return [] if names in (["none"], ["null"], [None]) else list(dict.fromkeys(map(str, names)))

    @field_validator("stages")
    @classmethod
    def _in_order(cls, stages: list[Stage]) -> list[Stage]:
        if any(one.after >= later.after for one, later in pairwise(stages)):
            raise ValueError("each stage must start after more steps than the one before")
        return stages

    @model_validator(mode="after")
    def _best_is_measured(self) -> Self:
        best = self.checkpoint.best
        measured = [entry["name"] for entry in self.eval.envs if entry.get("tasks", self.eval.tasks)]
        measured += self.sources if self.eval.tasks else ()
        if best and (not self.eval.tasks if best is True else best not in measured):
            raise ValueError(
                f"checkpoint.best={best} needs an evaluation to go by. Set it to true with eval.tasks above 0, "
                "or to a name from sources or eval.envs"
            )
        return self

    @model_validator(mode="after")
    def _stop_is_measured(self) -> Self:
        is_watched = self.command == "train" and (self.stop.target is not None or self.stop.plateau)
        if is_watched and not (self.eval.tasks and self.eval.every):
            key = "eval.every" if self.eval.tasks else "eval.tasks"
            raise ValueError(f"stop.target and stop.plateau go by evaluations. Raise {key} from 0")
        return self

    @property
    def best_metric(self) -> str | None:
        best = self.checkpoint.best
        return "eval/reward" if best in (True, None) else f"eval/{best}/reward" if best else None
