"""The sbatch script of one run."""

import logging
import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlexp.core.errors import UserError
from rlexp.plan.facts import shape_of
from rlexp.plan.memory import host_memory
from rlexp.plan.settings import Settings
from rlexp.plan.slurm_site import SlurmSite
from rlexp.runtime.ray import NO_PROBES

log = logging.getLogger(__name__)

CPUS_PER_GPU = 8

RAY = """\
# Ray on every node. Its token lives only in this job's environment.
export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
head=$({{ hostname -i; hostname -I; }} | tr ' ' '\\n' | grep -F . | grep -m1 -v '^127')
: "${{head:?this node has no IPv4 address for the others to reach}}"
port=$((20000 + SLURM_JOB_ID % 10000))
export RAY_AUTH_TOKEN RAY_ADDRESS=$head:$port
ray=({python} -m ray.scripts.scripts start --block --num-cpus={cpus} --num-gpus={gpus})
quiet=$(mktemp -d) && echo '{{}}' >"$quiet/{no_probes}"  # or Ray asks the clouds' metadata addresses
srun --nodes=1 --ntasks=1 --cpus-per-task={cpus} --nodelist="$SLURMD_NODENAME" env HOME="$quiet" \\
    "${{ray[@]}}" --head --node-ip-address="$head" --port=$port --include-dashboard=false &
for _ in $(seq 300); do (: <"/dev/tcp/$head/$port") 2>/dev/null && break; sleep 1; done
srun --nodes={others} --ntasks={others} --cpus-per-task={cpus} --exclude="$SLURMD_NODENAME" --no-kill \\
    --kill-on-bad-exit=0 "${{ray[@]}}" --address="$RAY_ADDRESS" &
"""
RUN = """\
# This starts the run, or resumes it. On USR1 it saves and stops.
{python} -P -u -m rlexp.cli.slurm_job {folder} &
run=$!
trap 'kill -USR1 $run' TERM
trap 'kill -USR1 $run; out_of_time=1' USR1
while wait $run; status=$?; kill -0 $run 2>/dev/null; do :; done  # a signal ends a wait early
if [ -n "${{out_of_time:-}}" ] && [ $status -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


@dataclass(frozen=True)
class Allocation:
    nodes: int
    # These are for each node.
    gpus: int
    cpus: int
    memory_gb: int | None


def allocate(site: SlurmSite, gpus: int) -> Allocation:
    if gpus and not site.gpus_per_node:
        raise UserError(f"The layout needs {gpus} GPUs, and cluster.gpus_per_node is 0. Change one of them.")
    fewest = math.ceil(gpus / site.gpus_per_node) if gpus else 1
    if (nodes := site.nodes or fewest) < fewest:
        raise UserError(
            f"{gpus} GPUs need {fewest} nodes of {site.gpus_per_node}. Raise cluster.nodes, or leave it out."
        )
    # Across nodes it takes whole ones: a tensor-parallel server may not fit what an even split leaves.
    each = site.gpus_per_node if fewest > 1 else gpus
    return Allocation(nodes, each, site.cpus or CPUS_PER_GPU * (each or 1), site.memory_gb)


def with_memory(allocation: Allocation, jobs: Sequence[Settings]) -> Allocation:
    """A site's default is seldom enough for a job on GPUs."""
    site = jobs[0].cluster
    if site.memory_gb or not allocation.gpus or any(name.startswith("mem") for name in site.sbatch):
        return allocation
    try:
        needs = [_host_memory(job, allocation.gpus) for job in jobs if job.backend.loads_model]
    except UserError as error:
        log.warning("The job asks for no memory, as its model's size is not known. Set cluster.memory_gb. %s", error)
        return allocation
    return replace(allocation, memory_gb=math.ceil(max(needs) / 2**30) if needs else None)


def _host_memory(job: Settings, gpus: int) -> float:
    """By its fullest node."""
    ranks = min(gpus, job.backend.gpus_of(gpus))
    server = job.sampler.server()
    server_gpus = min(gpus, job.sampler.own_gpus or ranks) if server else 0
    sharded = getattr(job.backend, "parallel", None) == "fsdp"
    return host_memory(shape_of(job), job.trainer.lora_rank, ranks, sharded, server_gpus, job.sampler.gpus_together)


def gres(site: SlurmSite, allocation: Allocation) -> str | None:
    return ":".join(filter(None, ("gpu", site.gpu_type, str(allocation.gpus)))) if allocation.gpus else None


def preamble(site: SlurmSite) -> list[str]:
    return [*site.setup, *(["export HF_HUB_OFFLINE=1"] if site.offline else [])]


def script(site: SlurmSite, allocation: Allocation, name: str, folder: Path, workdir: Path, debug: bool) -> str:
    options: dict[str, object] = {
        "job-name": name,
        "partition": (debug and site.debug_partition) or site.partition,
        "account": site.account,
        "qos": (debug and site.debug_qos) or site.qos,
        "constraint": site.constraint,
        "time": site.debug_time if debug else site.time,
        "nodes": allocation.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": allocation.cpus,
        "gres": gres(site, allocation),
        "mem": allocation.memory_gb and f"{allocation.memory_gb}G",
        "output": str(folder / "slurm").replace("%", "%%") + "/%j.log",
        "open-mode": "append",
        "requeue": True,
        "signal": f"B:USR1@{site.warning_seconds}",
    }
    python = shlex.quote(sys.executable)
    ray = RAY.format(python=python, others=allocation.nodes - 1, no_probes=NO_PROBES, **vars(allocation))
    parts = [
        "\n".join(
            ["#!/bin/bash", *(_directive(*option) for option in (options | site.sbatch).items() if option[1]), ""]
        ),
        "\n".join(["set -e", *preamble(site), f"cd {shlex.quote(str(workdir))}", "set +e", ""]),
        *([ray] if allocation.nodes > 1 else []),
        RUN.format(python=python, folder=shlex.quote(str(folder))),
    ]
    return "\n".join(parts)


def _directive(name: str, value: object) -> str:
    if "\n" in f"{name}{value}":
        raise UserError(f"The sbatch option {name} holds a line break. Remove it.")
    return f"#SBATCH --{name}" + ("" if value is True else f"={shlex.quote(str(value))}")
