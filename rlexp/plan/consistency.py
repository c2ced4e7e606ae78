"""How one config group follows from another, and the settings that do not fit together."""

import json
from collections.abc import Sequence

from rlexp.config.build import class_of, own_code
from rlexp.config.tree import Tree
from rlexp.core.components import Agent
from rlexp.core.errors import UserError, suggest
from rlexp.core.records import POLICY
from rlexp.models.settings import SamplerSettings
from rlexp.plan.options import SAMPLING, RunOptions
from rlexp.training.backend import Backend, Job, TrlSettings
from rlexp.training.trainer import Trainer


def with_sampler(tree: Tree) -> Tree:
    """In training, `sampler=auto` is the back end's own, if it has one."""
    own = class_of("backend", tree.get("backend"), Backend, "backend").sampler
    node = tree.get("sampler")
    if own and tree.get("command", "train") == "train" and isinstance(node, dict) and node.get("type") == "auto":
        return tree | {"sampler": node | {"type": own}}
    return tree


def check_backend(tree: Tree, backend: Backend, sampler: SamplerSettings, job: Job) -> None:
    name = tree["backend"]["type"]
    chosen = tree["sampler"]["type"]
    trains = tree["command"] == "train"
    if sampler.of_backend and not (trains and backend.sampler == chosen):
        raise UserError(f"sampler={chosen} samples only while its own back end trains. Leave out sampler.")
    if trains and backend.sampler not in (None, chosen):
        raise UserError(f"backend={name} cannot hand its weights to sampler={chosen}. Leave out sampler.")
    evaluated = [tree["eval"], *tree["eval"]["envs"]]
    if (
        trains
        and (backend.sampler or _is_served(tree))
        and any(own.get("top_p") or own.get("top_k") for own in evaluated)
    ):
        raise UserError("A service cannot take eval.top_p or eval.top_k. Give them to `rlexp eval` afterwards.")
    if trains and backend.is_tied_here and (runtime := tree["runtime"]["type"]) != "local":
        raise UserError(f"backend={name} trains on this machine's GPUs. Leave out runtime={runtime}.")
    if trains and job.trainer.qlora and isinstance(backend, TrlSettings) and backend.parallel == "fsdp":
        raise UserError("FSDP cannot shard weights of 4 bits. Set backend.parallel=ddp, or trainer.qlora=false.")
    shares_packs = trains and tree["backend"].get("sequence_parallel", 1) != 1
    if shares_packs and (tree["backend"]["parallel"] == "ddp" or job.trainer.qlora or job.trainer.packing == "flat"):
        raise UserError("backend.sequence_parallel needs FSDP and trees. Leave out ddp, qlora and flat packing.")
    if trains and (refused := backend.refusals(job)):
        fine = " ".join(f"{key}={json.dumps(value).strip(chr(34))}" for key, value in refused.items())
        raise UserError(f"backend={name} cannot honour {', '.join(refused)}. Use backend=trl, or set: {fine}")


def with_trained_roles(tree: Tree, trainer: type[Trainer]) -> Tree:
    """By default, `trainer.roles` holds what each agent's method trains."""
    nodes = [source.get("agent") for source in tree.get("sources", {}).values()] or [tree["agent"]]
    methods = [class_of("agent", own_code(node, "agent"), Agent, "agent").method for node in nodes]
    trained = dict.fromkeys(role for method in methods for role in (method.trained if method else [POLICY]))
    if trainer.is_supervised:  # a demonstration is the policy's, whichever agent is evaluated
        trained = {POLICY: None}
    return tree | {"trainer": {"type": None, "roles": list(trained)} | tree["trainer"]}


def check_roles(agents: Sequence[Agent], trained: Sequence[str], run: RunOptions) -> None:
    for agent in agents:
        for role, name in agent.models.items():
            if agent.method and role not in agent.method.roles:
                raise UserError(f"agent.models.{role}: there is no such role. {suggest(role, agent.method.roles)}")
            if name not in run.models:
                raise UserError(f"agent.models.{role}={name} names no entry of `models`. Set models.{name}.name=MODEL.")
            if role in trained and run.command == "train":
                raise UserError(f"models.{name} plays {role}, so that cannot be trained. Take it out of trainer.roles.")
    if all(agent.method for agent in agents):
        known = {role for agent in agents if agent.method for role in agent.method.roles}
        if unknown := [role for role in trained if role not in known]:
            raise UserError(f"trainer.roles: the agent has no role {unknown[0]}. {suggest(unknown[0], known)}")


def check_command(tree: Tree, gives_ids: bool, trainer: Trainer) -> None:
    """Refuses settings that the command could not honour."""
    command = tree["command"]
    sampler = tree["sampler"]
    _check_sources(tree, trainer)
    if command in ("train", "serve") and not gives_ids:
        raise UserError(
            f"sampler={sampler['type']} gives text but no token ids, and training needs exactly the ids that were "
            "sampled. Train with sampler=vllm or local, or use this one with `rlexp eval`, `rollout` or `datagen`."
        )
    if command == "train" and not trainer.is_supervised and sampler["temperature"] < 0.01:
        raise UserError(f"sampler.temperature={sampler['temperature']}: training needs at least 0.01. Raise it.")
    if command in ("train", "serve") and (cut := [key for key in ("top_p", "top_k") if sampler.get(key) is not None]):
        raise UserError(f"sampler.{cut[0]} would bias the gradient, so it is only for evaluation. Set eval.{cut[0]}.")
    if tree["against"] and command != "eval":
        raise UserError("against is for `rlexp eval`. A training run is compared with its own start anyway.")
    if command not in ("eval", "rollout") and (tree["eval"]["only_envs"] or tree["eval"]["split"] != "all"):
        raise UserError("eval.only_envs and eval.split are for `rlexp eval` and `rollout`. Leave them out.")
    if command in ("eval", "rollout") and not (
        tree["eval"]["tasks"] and (tree["eval"]["envs"] or not tree["eval"]["only_envs"])
    ):
        raise UserError("There is nothing to evaluate. Set eval.tasks above 0, and name env or eval.envs.")
    if command == "datagen" and tree["eval"]["envs"]:
        raise UserError("datagen samples one environment. Name it in env, and leave out eval.envs.")
    if command in SAMPLING and (tree["runtime"]["type"] != "local" or tree["runtime"].get("workers")):
        raise UserError(f"`rlexp {command}` runs its episodes in one process. Leave out runtime.")


def _is_served(tree: Tree) -> bool:
    kinds = {owner["env"]["type"] for owner in (tree, *tree["sources"].values())}
    return bool(kinds & {"remote", "atropos"}) or tree["serve"]["port"] is not None


def _check_sources(tree: Tree, trainer: Trainer) -> None:
    """Of the sources and the teacher."""
    command = tree["command"]
    if command != "train" and tree["sources"]:
        raise UserError(f"`rlexp {command}` takes one environment. Name it in env, and leave out sources.")
    if command != "train" and tree["isolate"]:
        raise UserError(f"`rlexp {command}` runs its episodes in one process. Leave out isolate.")
    if command != "serve" and tree["serve"]["url"]:
        raise UserError("serve.url is for `rlexp serve env`. A run listens on serve.host and serve.port.")
    if command != "train":
        return
    served = _is_served(tree)
    if trainer.is_supervised and (tree["sources"] or served):
        raise UserError("trainer=sft reads the demonstrations of one environment. Leave out sources and services.")
    if tree["control"] and (served or trainer.is_supervised or trainer.has_teacher or not tree["eval"]["tasks"]):
        raise UserError("control=true needs held-out tasks, and a run that learns from its own rewards. Leave it out.")
    if tree["stop"]["on_collapse"] == "rewind" and (served or tree["checkpoint"]["best"] is False):
        raise UserError("stop.on_collapse=rewind needs checkpoint.best, and no services. Leave it out.")
    if trainer.has_teacher and "teacher" not in tree["models"]:
        raise UserError("trainer=distill needs a teacher. Set models.teacher.name=MODEL, and base_url if it is served.")
    if tree["reward"]["type"] == "none" and not tree["sources"] and tree["trainer"]["type"] == "grpo" and not served:
        raise UserError("reward=none leaves nothing to learn from. Add trainer=distill, or choose a reward.")
