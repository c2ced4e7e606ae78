"""What a run makes of Hydra's own keys, and of variables that the user adds."""

import json
import logging
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rlexp.config.grammar import key_of, literal
from rlexp.config.tree import Tree
from rlexp.core.errors import UserError, nearest

log = logging.getLogger(__name__)

# Hydra's defaults. With these, rlexp names the folder in its own way.
USUAL_DIRS = {"run": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "sweep": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}"}
USUAL_NAME = "rlexp"
# key → the values that work, and what to do in place of any other
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "job.chdir": ((None, False), "To write into the run's folder, give your code '${hydra:runtime.output_dir}'."),
    "output_subdir": ((".hydra", None), "The run's config.yaml has the whole config, and no .hydra is written."),
    "callbacks": (({},), "In Python, rlexp.train takes on_step=FUNCTION."),
}


def describe_job(node: Tree, overrides: Sequence[str], primary: Path | None) -> None:
    """Hydra has seen only some of the overrides."""
    task = [word for word in overrides if not key_of(word).startswith(("hydra.", "hydra/"))]
    job = node["job"]
    form = job["config"]["override_dirname"]
    named = sorted(word for word in task if key_of(word) not in form["exclude_keys"])
    job["override_dirname"] = literal(form["item_sep"].join(named).replace("=", form["kv_sep"]))
    job["config_name"] = primary.stem if primary else "config"
    if job["name"] in ("???", "UNKNOWN_NAME", None):
        job["name"] = USUAL_NAME
    node["overrides"]["task"] = list(map(literal, task))
    for name in job["env_copy"]:  # a job inherits them anyway, and they may be secrets
        job["env_set"].pop(name, None)
    del node["help"], node["hydra_help"]


def resolved(config: DictConfig, key: str) -> Any:
    found = OmegaConf.select(config, key, throw_on_missing=True)
    return OmegaConf.to_container(found, resolve=True, throw_on_missing=True) if OmegaConf.is_config(found) else found


def settle(config: DictConfig, tree: Tree) -> Tree:
    """Sets the run's folder and name from Hydra's keys. Returns those of them that the job needs."""
    node = tree["hydra"]
    if "runtime" not in node:  # as in a saved config
        return dict(node)
    for key, (fine, instead) in REFUSED.items():
        if resolved(config, f"hydra.{key}") not in fine:
            raise UserError(f"hydra.{key} is not supported. {instead}")
    in_sweep = node["mode"] == "MULTIRUN"
    kind = "sweep" if in_sweep else "run"
    is_needed = node[kind]["dir"] != USUAL_DIRS[kind] or re.search(
        r"hydra[.:](runtime.output_dir|\w+\.dir)", _own(tree)
    )
    if is_needed and not (tree["output_dir"] or tree["resume"]):
        config.output_dir = literal(str(resolved(config, f"hydra.{kind}.dir")))
    kept: Tree = {}
    if in_sweep and node["sweep"]["subdir"] != "${hydra.job.num}":
        kept["subdir"] = str(resolved(config, "hydra.sweep.subdir"))
    if is_needed:
        folder = os.path.expanduser(str(config.resume or config.output_dir))
        config.hydra[kind].dir = literal(folder)
        inner = kept.get("subdir", str(node["job"]["num"])) if in_sweep else ""
        config.hydra.runtime.output_dir = literal(os.path.abspath(Path(folder, inner)))
    if node["job"]["name"] != USUAL_NAME and not tree["name"]:
        config["name"] = "${hydra.job.name}"
    if node["job"]["env_set"]:
        kept["job"] = {"env_set": resolved(config, "hydra.job.env_set")}
    if not isinstance(node["verbose"], bool | str | list):
        raise UserError("hydra.verbose must be true, a logger's name, or a list of names.")
    if node["verbose"]:
        kept["verbose"] = resolved(config, "hydra.verbose")
    if node["runtime"]["choices"].get("hydra/job_logging") != "default":
        if "runtime.output_dir" in json.dumps(node["job_logging"]):
            raise UserError("hydra.job_logging cannot write into the run's folder, which is made later. Name another.")
        kept["job_logging"] = resolved(config, "hydra.job_logging")
    return kept


def _own(tree: Tree) -> str:
    return json.dumps({key: value for key, value in tree.items() if key != "hydra"}, default=str, skipkeys=True)


def interpolated(tree: Tree) -> set[str]:
    """The top-level keys that an interpolation reads."""
    node = tree.get("hydra", {})
    job = {key: node.get("job", {}).get(key) for key in ("name", "env_set")}
    text = json.dumps(tree | {"hydra": node | {"overrides": {}, "job": job}}, default=str, skipkeys=True)
    return set(re.findall(r"\$\{(?:[\w.]+:\s*)?([\w-]+)", text))


def variables(tree: Tree, top_level: Collection[str], inner: Collection[str]) -> list[str]:
    """The keys that are no options and no slips: they are read, or were added on purpose."""
    node = tree["hydra"]
    for key in ("hydra", "variables"):
        if not isinstance(tree[key], dict):
            raise UserError(f"{key} is a map of keys, and takes no value of its own. Leave it out.")
    groups = {re.split("[./]", key.rpartition("@")[2])[0] for key in node.get("runtime", {}).get("choices", ())}
    read = groups | interpolated(tree)
    added = {key_of(word).partition(".")[0] for word in node.get("overrides", {}).get("task", ()) if word[0] == "+"}
    found = []
    for key in (key for key in tree if key not in top_level):
        is_slip = key in (*inner, *tree["variables"]) or nearest(str(key), top_level, 0.75)
        if key in read:
            found.append(key)
        elif key in added and not is_slip:
            log.warning("%s is no option, and no interpolation reads it. It is only recorded.", key)
            found.append(key)
    return found
