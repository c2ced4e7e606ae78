"""What this machine has: cores, memory and GPUs."""

import os
import subprocess
from contextlib import suppress

# These libraries report usage unless told not to.
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "TOKENIZERS_PARALLELISM": "false",
}


def switch_off_telemetry() -> None:
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ask_gpus(*fields: str) -> list[list[str]]:
    """These fields of nvidia-smi's, for each GPU of this machine."""
    query = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        found = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.split(", ") for line in found.splitlines() if line.strip()]


def visible_gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]
    return [index for (index,) in ask_gpus("index")]


def gpu_bytes(count: int) -> int | None:
    """Of the smallest of the first so many visible GPUs."""
    used = visible_gpus()[:count]
    found = ask_gpus("index", "uuid", "memory.total")
    return min((int(mib) * 2**20 for *names, mib in found if mib.isdecimal() and {*names} & {*used}), default=None)


def memory_bytes() -> int:
    """Of this machine, or of its container."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as limit:  # it holds "max" if there is none
        return min(total, int(limit.read()))
    return total
