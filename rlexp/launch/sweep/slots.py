"""What each of several jobs at once gets: a GPU or a share of the cores, and ports."""

import logging
import socket
from contextlib import ExitStack

from rlexp.core import machine

log = logging.getLogger(__name__)

# torch.distributed's, vLLM's, and one for the user's own services.
PORTS = ("MASTER_PORT", "VLLM_PORT", "RLEXP_PORT")
THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def slots(wanted: int, jobs: int, gpus_each: int = 1) -> list[dict[str, str]]:
    """The environment variables of each slot. A lone job keeps the whole machine."""
    visible = machine.visible_gpus()
    cores = machine.cores()
    gpus = [",".join(visible[end - gpus_each : end]) for end in range(gpus_each, len(visible) + 1, gpus_each)]
    count = min((len(gpus) or cores) if wanted == -1 else wanted, jobs)
    if count <= 1:
        return [{}]
    if count > (len(gpus) or cores):
        log.warning("%d jobs at once share %s.", count, f"{len(visible)} GPUs" if gpus else f"{cores} cores")
    ports = iter(_free_ports(count * len(PORTS)))
    return [
        dict.fromkeys(THREADS, str(max(1, cores // count)))
        | {name: str(next(ports)) for name in PORTS}
        | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {})
        for slot in range(count)
    ]


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:  # all at once, so that they differ
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
