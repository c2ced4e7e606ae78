"""A run's whole config, typed and checked. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rlexp.config.build import class_of, own_code, validate, with_defaults
from rlexp.config.tree import Tree
from rlexp.core.components import Agent, Clock, Environment, Reward
from rlexp.core.errors import UserError, at
from rlexp.core.models import Model
from rlexp.core.options import Options
from rlexp.core.sandbox import Sandbox
from rlexp.envs.remote import Remote
from rlexp.models.settings import SamplerSettings
from rlexp.plan import autos, consistency, entries, hydra_keys, paths
from rlexp.plan.compose import resolve
from rlexp.plan.options import RunOptions
from rlexp.plan.slurm_site import SlurmSite
from rlexp.rollout.opening import Shared
from rlexp.rollout.other_models import OtherModels, schema_of
from rlexp.rollout.source_spec import SourceSpec
from rlexp.runtime.settings import Runtime
from rlexp.training.backend import Backend, Job
from rlexp.training.trainer import Trainer
from rlexp.training.trl_options import OURS as TRL_NAMES

if TYPE_CHECKING:
    from rlexp.envs.retrieval.retriever import Searcher

BASES: dict[str, type[Options]] = {
    "env": Environment,
    "reward": Reward,
    "agent": Agent,
    "sampler": SamplerSettings,
    "trainer": Trainer,
    "backend": Backend,
    "sandbox": Sandbox,
    "runtime": Runtime,
}
# These groups have one schema, and their files only hold values.
FIXED: dict[str, type[Options]] = {"model": Model, "cluster": SlurmSite}
PER_COMMAND = ("output_dir", "resume", "dry_run")


@dataclass(frozen=True, kw_only=True)
class Settings:
    tree: Tree
    run: RunOptions
    model: Model
    env: Environment
    reward: Reward
    agent: Agent
    sampler: SamplerSettings
    trainer: Trainer
    backend: Backend
    sandbox: Sandbox
    runtime: Runtime
    cluster: SlurmSite
    # Without `sources` in the config, the one that `env`, `reward` and `agent` make.
    sources: list[SourceSpec]
    eval_envs: list[SourceSpec]
    models: OtherModels
    schemas: autos.Schemas
    # For a resume: key → [saved value, new value].
    changes: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return entries.name_of(self.tree["env"])

    @property
    def open(self) -> frozenset[str]:
        """The keys that are still `auto`. Their typed values only stand in."""
        return frozenset(autos.stand_ins(self.tree, self.schemas))

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """For keys that can be `auto`. The components, which may have been set up, stay the same objects."""
        if not values:
            return self
        new = _typed(autos.filled(self.tree, self.schemas, values), self.schemas)
        return replace(
            self,
            tree=new.tree,
            run=self.run.model_copy(update={"eval": new.run.eval}),
            sampler=new.sampler,
            trainer=new.trainer,
            backend=new.backend,
            sources=list(map(_keeping_components, self.sources, new.sources)),
            eval_envs=list(map(_keeping_components, self.eval_envs, new.eval_envs)),
        )

    @cached_property
    def retriever(self) -> "Searcher | None":
        if not (self.run.retrieval.corpus or self.run.retrieval.url):
            return None
        from rlexp.envs.retrieval.retriever import Searcher  # numpy is slow to import

        return Searcher(self.run.retrieval)

    def shared(self, clock: Clock) -> Shared:
        return Shared(self.sandbox, self.models, self.retriever, clock)

    @property
    def remote_sources(self) -> list[SourceSpec]:
        """Those whose groups come from services."""
        return [spec for spec in self.sources if isinstance(spec.env, Remote)]

    @property
    def local_sources(self) -> list[SourceSpec]:
        return [spec for spec in self.sources if not isinstance(spec.env, Remote)]

    @property
    def specs(self) -> list[SourceSpec]:
        """Every environment that the command opens. The trained ones come first."""
        trained = self.local_sources if self.run.command == "train" else self.sources
        return self.eval_envs if self.run.eval.only_envs else trained + self.eval_envs

    @property
    def serves(self) -> bool:
        """Whether services may join a training run."""
        return self.run.serve.port is not None or bool(self.remote_sources)

    @property
    def draws(self) -> int:
        """The training tasks that the run takes."""
        return self.trainer.steps * self.trainer.groups_per_step

    @property
    def job(self) -> Job:
        temperature = 1 if self.trainer.is_supervised else self.sampler.temperature
        return Job(model=self.model, trainer=self.trainer, temperature=temperature, seed=self.run.seed)

    def at(self, step: int) -> "Settings":
        """With the stages that have begun by then. `tree` stays as it was given."""
        changes: dict[str, Any] = {}
        for stage in (stage for stage in self.run.stages if stage.after <= step):
            changes |= stage.model_dump(exclude={"after"}, exclude_none=True)
        if not changes:
            return self
        limit = {"max_tokens": changes.pop("max_tokens")} if "max_tokens" in changes else {}
        sampler = self.sampler.model_copy(update=limit)

        def limited(spec: SourceSpec) -> SourceSpec:
            return replace(spec, run_sampler=sampler, share=spec.share and spec.share.model_copy(update=limit))

        return replace(
            self,
            sampler=sampler,
            trainer=validate(type(self.trainer), dict(self.trainer) | changes, "trainer"),
            sources=list(map(limited, self.sources)),
            eval_envs=list(map(limited, self.eval_envs)),
        )


def _keeping_components(old: SourceSpec, new: SourceSpec) -> SourceSpec:
    return replace(new, env=old.env, reward=old.reward, agent=old.agent)


def spelt_out(tree: Tree) -> tuple[Tree, dict[str, type[Options]]]:
    """With every option's default, and unchecked. Also returns each group's schema."""
    tree = tree | {group: own_code(tree.get(group), group) for group in ("reward", "agent")}
    tree = consistency.with_sampler(tree)
    schemas: dict[str, type[Options]] = {
        group: class_of(group, tree.get(group), base, group) for group, base in BASES.items()
    }
    schemas |= FIXED
    tree = consistency.with_trained_roles(tree, cast(type[Trainer], schemas["trainer"]))
    nodes = {group: with_defaults(schema, tree.get(group, {})) for group, schema in schemas.items()}
    tree = with_defaults(RunOptions, {key: tree[key] for key in tree if key not in nodes}) | nodes
    return tree, schemas | {"": RunOptions}


def build(tree: Tree, own_folders: Sequence[Path] = ()) -> Settings:
    tree, schemas = spelt_out(tree)
    inner = {key for schema in schemas.values() for key in schema.model_fields} | TRL_NAMES.keys()
    variables = hydra_keys.variables(tree, [*filter(None, schemas), *RunOptions.model_fields], inner)
    tree = resolve(autos.pinned(tree, schemas))
    if variables:
        tree["variables"] = tree["variables"] | {name: tree.pop(name) for name in variables}
    entries.spell_out(tree, own_folders)
    autos.open_eval_limits(tree)
    gives_ids = getattr(schemas["sampler"], "gives_ids", True)
    if isinstance(tree["models"], dict):
        tree["models"] = {name: with_defaults(schema_of(node), node) for name, node in tree["models"].items()}
    paths.anchor(tree, served=not gives_ids)
    if tree["command"] != "train":  # only training derives
        tree = autos.filled(tree, schemas, autos.stand_ins(tree, schemas))
    return _typed(tree, schemas)


def _typed(given: Tree, schemas: autos.Schemas) -> Settings:
    tree = autos.filled(given, schemas, autos.stand_ins(given, schemas))
    parts: dict[str, Any] = {}
    problems = []
    for group, schema in schemas.items():
        node = tree[group] if group else {key: tree[key] for key in tree if key not in schemas}
        try:
            parts[group or "run"] = validate(schema, node, group)
        except UserError as problem:
            problems.append(str(problem))
    for key in tree.keys() - schemas.keys() - RunOptions.model_fields.keys():
        problems += [f"There is {group}.{key}." for group, schema in schemas.items() if key in schema.model_fields]
        if key in tree["variables"]:
            problems.append(f"The run's config has {key} filled in. Set the keys that read it.")
        if key in ("teacher", "judge"):
            problems.append(f"There is models.{key}.name.")
    for key in (tree.keys() | tree["trainer"].keys()) & TRL_NAMES.keys() - schemas["trainer"].model_fields.keys():
        if problems and key not in RunOptions.model_fields:
            problems.append(f"For TRL's {key}, use {TRL_NAMES[key]}.")
    if problems:
        raise UserError("\n".join(problems))
    run = parts["run"]
    trainer = parts["trainer"]
    consistency.check_command(tree, parts["sampler"].gives_ids, trainer)
    trained = entries.trained_specs(tree, parts)
    if run.command == "train":
        trained = list(map(trainer.source_for, trained))
    taken = [] if run.eval.only_envs else [spec.name for spec in trained]
    others = entries.evaluated_specs(run, tree["agent"], parts["sampler"], taken)
    consistency.check_roles([spec.agent for spec in trained], [] if trainer.is_supervised else trainer.roles, run)
    models = OtherModels.of(run.models)
    settings = Settings(tree=given, schemas=schemas, sources=trained, eval_envs=others, models=models, **parts)
    consistency.check_backend(tree, settings.backend, settings.sampler, settings.job)
    for stage in run.stages:
        with at(f"The stage after step {stage.after}"):
            settings.at(stage.after)
    return settings
