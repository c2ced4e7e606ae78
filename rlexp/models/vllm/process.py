"""A vLLM server's command line, and its process."""

import asyncio
import json
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlexp.core.errors import UserError, shorten
from rlexp.core.models import Model
from rlexp.core.placement import LOOPBACK
from rlexp.core.secrets import redact
from rlexp.models.auto import config_of, has_experts, has_tower
from rlexp.models.vllm.probe import QUIET
from rlexp.models.vllm.settings import VllmOptions
from rlexp.runtime.programs import tied

PLUGIN = Path(__file__).with_name("plugin")
ENTRY = "vllm.entrypoints.launchers.api_server.entry"
NEEDED = {
    "VLLM_SERVER_DEV_MODE": "1",  # opens the routes that pause a server and load weights
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_RELOAD_MODE": "layerwise",  # the default of 0.36 refuses weights that come without a frozen tower
}
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# On a CPU, vLLM dies if it cuts the prompt of a seeded request into chunks.
ON_CPU = {"enable_chunked_prefill": False, "kv_cache_memory_bytes": 1 << 30, "enforce_eager": True}
TAIL_BYTES = 1 << 16


def needed_options(model: Model, lora_rank: int, bf16: bool) -> dict[str, Any]:
    """What any server must have, whoever starts it."""
    config = config_of(model)
    options = {
        "model": model.name,
        "revision": model.revision,
        "trust_remote_code": model.trust_remote_code or None,
        "dtype": "bfloat16" if bf16 else "float32",
        "logprobs_mode": "processed_logprobs",  # after temperature
        "generation_config": "vllm",  # not the model's own top-k and length limit
        "language_model_only": has_tower(config) or None,
    }
    if not lora_rank:
        return options | {"worker_extension_cls": "rlexp_vllm.Worker"}
    # PEFT doubles the rank where an expert's two input matrices are fused.
    factor = 2 if has_experts(config) else 1
    if factor * lora_rank > LORA_RANKS[-1]:
        raise UserError(f"vLLM takes adapters up to rank {LORA_RANKS[-1] // factor}. Lower trainer.lora_rank.")
    return options | {
        "enable_lora": True,
        "max_lora_rank": min(rank for rank in LORA_RANKS if rank >= factor * lora_rank),
        "enable_mixed_moe_lora_format": has_experts(config) or None,
    }


def own_options(settings: VllmOptions, gpu: bool, qlora: bool) -> dict[str, Any]:
    """What a server that rlexp starts gets besides."""
    options: dict[str, Any] = {"middleware": "rlexp_vllm.Guard", "disable_uvicorn_access_log": True}
    if not gpu:
        return options | ON_CPU | settings.vllm
    options |= {
        "tensor_parallel_size": settings.tensor_parallel,
        "gpu_memory_utilization": settings.memory_share,
        "max_model_len": -1,  # the model's own context, or as much of it as the cache holds
        "enable_sleep_mode": (settings.colocated and settings.sleep) or None,
        "quantization": "bitsandbytes" if qlora else None,
    }
    return options | {name.replace("-", "_"): value for name, value in settings.vllm.items()}


def flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            words += [f"--{flag}", *map(str, value)]
        elif value is not None:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


class ServerProcess:
    """It lives in a worker, and the server dies with that."""

    _child: asyncio.subprocess.Process

    def __init__(self, log: Path) -> None:
        self._log = log

    @classmethod
    async def create(cls, log: Path) -> "ServerProcess":
        log.parent.mkdir(exist_ok=True)
        return cls(log)

    async def launch(self, python: str, options: dict[str, Any], host: str, key: str, gpu: bool) -> str:
        """Returns its URL at once, long before it answers."""
        with socket.create_server((host, 0)) as free:
            port = free.getsockname()[1]
        path = os.pathsep.join(filter(None, [str(PLUGIN), os.environ.get("PYTHONPATH")]))
        # A server never spans nodes, so its own processes meet on loopback.
        env = {"VLLM_HOST_IP": LOOPBACK, "VLLM_CPU_OMP_THREADS_BIND": "nobind"} | QUIET | dict(os.environ)
        env |= NEEDED | {"VLLM_API_KEY": key, "PYTHONPATH": path}
        env["PATH"] = os.pathsep.join([os.path.dirname(python), env.get("PATH", "")])  # it builds kernels with ninja
        if host == LOOPBACK:
            env = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1)) | env
        if gpu:
            env.pop("OMP_NUM_THREADS", None)
        with open(self._log, "ab") as log:
            self._start = log.tell()
            self._child = await asyncio.create_subprocess_exec(
                *tied([python, "-P", "-m", ENTRY, *flags(options | {"host": host, "port": port})]),
                stdin=asyncio.subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )
        return f"http://{host}:{port}"

    async def ended(self) -> str:
        """Waits for its end, and says how that came about."""
        while self._child.returncode is None:  # `wait` would also wait for the pipe that its watcher holds
            await asyncio.sleep(0.2)
        with open(self._log, "rb") as log:
            log.seek(max(self._start, self._log.stat().st_size - TAIL_BYTES))
            tail = re.sub(r"WARNING .*", "", log.read().decode(errors="replace"))
        errors = re.findall(r"(?:\w+(?:Error|Exception)|error): .*", tail)
        cause = f" ({shorten(redact(errors[0]), 500)})" if errors else ""
        return f"it ended with status {self._child.returncode}{cause}; see {self._log}"
