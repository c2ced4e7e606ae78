"""Reinforcement learning on language models and agents. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlexp.core.components import Agent, Environment, McpServer, Method, Policy, Resources, Reward
from rlexp.core.decorators import agent, reward
from rlexp.core.errors import Fault, UserError
from rlexp.core.records import Call, Episode, Group, Score, Step, Task
from rlexp.core.sandbox import Box, Copy, Run, Spec

if TYPE_CHECKING:
    from rlexp.api import evaluate, load, train
    from rlexp.api.result import Result
    from rlexp.data.fields import split_of
    from rlexp.envs.sourced import Sourced
    from rlexp.jobs.check.audit import assert_sound
    from rlexp.jobs.check.backend import BackendContract
    from rlexp.runtime.channel import CallFailed, WorkerEnded, WorkerProcess
    from rlexp.runtime.pool import WorkerPool
    from rlexp.training.backend import Evidence, Job
    from rlexp.training.remote.settings import RemoteBackend, RemoteSampler
    from rlexp.verifiers.scorers.base import Posed, Scorer

__all__ = [
    "Agent",
    "BackendContract",
    "Box",
    "Call",
    "CallFailed",
    "Copy",
    "Environment",
    "Episode",
    "Evidence",
    "Fault",
    "Group",
    "Job",
    "McpServer",
    "Method",
    "Policy",
    "Posed",
    "RemoteBackend",
    "RemoteSampler",
    "Resources",
    "Result",
    "Reward",
    "Run",
    "Score",
    "Scorer",
    "Sourced",
    "Spec",
    "Step",
    "Task",
    "UserError",
    "WorkerEnded",
    "WorkerPool",
    "WorkerProcess",
    "agent",
    "assert_sound",
    "evaluate",
    "load",
    "reward",
    "split_of",
    "train",
]

# Imported on first use: every worker process imports this package.
_LAZY = {
    "train": "api",
    "evaluate": "api",
    "load": "api",
    "Result": "api.result",
    "assert_sound": "jobs.check.audit",
    "split_of": "data.fields",
    "Posed": "verifiers.scorers.base",
    "Scorer": "verifiers.scorers.base",
    "CallFailed": "runtime.channel",
    "WorkerEnded": "runtime.channel",
    "WorkerProcess": "runtime.channel",
    "WorkerPool": "runtime.pool",
    "Sourced": "envs.sourced",
    "BackendContract": "jobs.check.backend",
    "Evidence": "training.backend",
    "Job": "training.backend",
    "RemoteBackend": "training.remote.settings",
    "RemoteSampler": "training.remote.settings",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'rlexp' has no attribute {name!r}")
        return getattr(import_module(f"rlexp.{_LAZY[name]}"), name)
