"""The options of `sampler=vllm`."""

import re
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from rlexp.core.errors import UserError, shorten, suggest
from rlexp.core.placement import devices
from rlexp.models.settings import SamplerSettings, ServerShare
from rlexp.models.vllm import probe
from rlexp.runtime.programs import python_for

INSTALL = "Run `rlexp install vllm`, or name a Python that has vLLM 0.32 to 0.36 in sampler.python."
# Of a GPU that it shares, where what the others leave is not known.
CROWDED_SHARE = 0.3
# Engine options that rlexp sets → what to use instead.
OURS = {
    "model": "model.name",
    "revision": "model.revision",
    "trust_remote_code": "model.trust_remote_code",
    "dtype": "backend.precision",
    "tensor_parallel_size": "sampler.tensor_parallel",
    "pipeline_parallel_size": "sampler.tensor_parallel",
    "data_parallel_size": "sampler.gpus",
    "gpu_memory_utilization": "sampler.gpu_memory",
    "enable_sleep_mode": "sampler.sleep",
    "enable_lora": "trainer.lora_rank",
    "max_lora_rank": "trainer.lora_rank",
} | dict.fromkeys(
    ("host", "port", "served_model_name", "logprobs_mode", "generation_config", "worker_extension_cls", "middleware"),
    "sampler.base_url, with a server of your own",
)


class VllmOptions(SamplerSettings):
    gpus: NonNegativeInt = 0
    """GPUs for vLLM alone. With 0 it shares the learner's."""
    tensor_parallel: PositiveInt = 1
    """GPUs of each server."""
    gpu_memory: float | None = Field(None, gt=0, le=1)
    """The share of each GPU's memory that vLLM takes: by default 0.9 of its own, or what the resting learner leaves."""
    sleep: bool = True
    """On the learner's GPUs, free their memory during each update."""
    base_url: list[str] = []
    """Servers that already run, one or a list. rlexp then starts none, and changes their weights."""
    python: str | None = None
    """The Python that has vLLM. By default the one that `rlexp install vllm` installs, and without that this one."""
    vllm: dict[str, Any] = {}
    """Engine options, as in {max_model_len: 8192, enforce_eager: true}."""
    sync: Literal["auto", "files", "broadcast"] = "auto"
    """How full weights reach it. `auto` is a broadcast (NCCL) to GPUs of its own, and otherwise files."""
    sync_dir: str | None = None
    """Where those files go. By default /dev/shm or TMPDIR, or the run folder if servers may be on other machines."""
    max_requests: PositiveInt = 512
    """Requests that one server has at once."""
    restarts: NonNegativeInt = 3
    """Times that each server is started again after it has died."""
    start_timeout: PositiveFloat = 900
    """Seconds that a server may take to start; for base_url, that the run waits while none answers."""

    label: ClassVar[str] = "vLLM"

    @field_validator("base_url", mode="before")
    @classmethod
    def _roots(cls, urls: Any) -> Any:
        urls = [urls] if isinstance(urls, str) else urls or []
        if not isinstance(urls, list) or not all(re.match(r"https?://\S+$", str(url)) for url in urls):
            raise ValueError("must be a URL such as http://HOST:8000, or a list of them")
        return list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in urls))

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if taken := [name for name in self.vllm if name.replace("-", "_") in OURS]:
            raise ValueError(f"vllm.{taken[0]} is set by rlexp. Use {OURS[taken[0].replace('-', '_')]}")
        if self.base_url and (self.gpus or self.vllm or self.gpu_memory or self.tensor_parallel > 1):
            raise ValueError("with base_url no server is started. Leave out gpus, gpu_memory, tensor_parallel and vllm")
        if self.gpus % self.tensor_parallel:
            raise ValueError("gpus must be a multiple of tensor_parallel")
        return self

    @property
    def colocated(self) -> bool:
        return not self.gpus and not self.base_url

    @property
    def capacity(self) -> int:
        return self.max_requests * (self.gpus // self.tensor_parallel or 1)

    @property
    def memory_share(self) -> float:
        return self.gpu_memory or (CROWDED_SHARE if self.colocated else 0.9)

    @property
    def interpreter(self) -> str:
        return python_for("vllm", self.python)

    @property
    def own_gpus(self) -> int:
        return self.gpus

    @property
    def gpus_together(self) -> int:
        return self.tensor_parallel

    @property
    def outside_urls(self) -> list[str]:
        return self.base_url

    def alone(self, gpus: int) -> tuple[SamplerSettings, int]:
        if self.base_url:
            raise UserError("To score the model that a server already has, add sampler=openai.")
        return self.model_copy(update={"gpus": self.gpus or self.tensor_parallel}) if gpus else self, 0

    def server(self) -> ServerShare | None:
        if self.base_url:
            return None
        length = self.vllm.get("max_model_len")
        return ServerShare(
            share=None if self.colocated and self.sleep and not self.gpu_memory else self.memory_share,
            tensor_parallel=self.tensor_parallel,
            context=length if isinstance(length, int) and length > 0 else None,
            colocated=self.colocated,
            sleeps=self.sleep,
        )

    def taking(self, share: float) -> SamplerSettings:
        return self.model_copy(update={"gpu_memory": share})

    def where(self, learner_gpus: int) -> str:
        if self.base_url:
            return f"vLLM at {', '.join(self.base_url)}"
        gpus = range(learner_gpus) if self.colocated else range(learner_gpus, learner_gpus + self.gpus)
        if not (servers := [devices(first, self.tensor_parallel) for first in gpus[:: self.tensor_parallel]]):
            return "a vLLM server on the CPU"
        asleep = ", asleep during updates" if self.colocated and self.sleep else ""
        return f"a vLLM server on {'; one on '.join(servers)}, taking {self.memory_share:.0%} of each{asleep}"

    def check_beside(self, learner_gpus: int) -> None:
        if self.colocated and (learner_gpus or 1) % self.tensor_parallel:
            shared = f"{learner_gpus} GPUs that vLLM shares with the learner"
            raise UserError(f"sampler.tensor_parallel must divide the {shared}.")
        if self.colocated and learner_gpus and self.sync == "broadcast":
            raise UserError("NCCL cannot send to the GPU that it sends from. Set sampler.gpus, or sampler.sync=files.")

    def check(self) -> None:
        if not self.base_url and (obstacle := probe.obstacle(self.interpreter)):
            raise UserError(f"sampler=vllm cannot start: {obstacle}. {INSTALL}")
        known = probe.engine_options(self.interpreter) if self.vllm else []
        if unknown := [name for name in self.vllm if known and name.replace("-", "_") not in known]:
            raise UserError(f"sampler.vllm.{unknown[0]} is not an engine option. {shorten(suggest(unknown[0], known))}")
