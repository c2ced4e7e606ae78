"""`sampler=local`, `vllm` and `auto`. Each imports its heavy half only when it opens."""

import logging

from rlexp.core.models import Model, Sampler, Weights
from rlexp.models.settings import LocalOptions, SamplerSettings, Site
from rlexp.models.vllm import probe
from rlexp.models.vllm.settings import INSTALL, VllmOptions

log = logging.getLogger(__name__)


class Local(LocalOptions):
    """Samples in this process, from the learner's own weights."""

    async def open(self, weights: Weights, site: Site) -> Sampler:
        from rlexp.models.local import LocalSampler
        from rlexp.models.replica import ReplicaSampler

        if weights.handle:
            return LocalSampler(self, weights)
        return await ReplicaSampler.open(self, weights, site.scratch(weights.size))


class Vllm(VllmOptions):
    """Samples from vLLM: on the learner's GPUs, on GPUs of its own, or from servers that already run."""

    async def check_outside(self, url: str, model: Model, lora_rank: int) -> None:
        from rlexp.models.vllm.servers import check_running

        await check_running(url, self, model, lora_rank)

    async def open(self, weights: Weights, site: Site) -> Sampler:
        from rlexp.models.vllm.sampler import VllmSampler

        return await VllmSampler.open(self, weights, site)


class Auto(Vllm, Local):
    """vLLM where there is a GPU and vLLM works, or where one of its options is set. Otherwise the local sampler."""

    def pick(self, learner_gpus: int) -> tuple[SamplerSettings, str]:
        vllm, local = (kind(**self.model_dump(include=set(kind.model_fields))) for kind in (Vllm, Local))
        own = Vllm.model_fields.keys() - Local.model_fields.keys() - {"python"}
        if given := sorted(own & self.model_dump(exclude_defaults=True).keys()):
            return vllm, f"sampler.{given[0]} is set"
        if not learner_gpus:
            return local, "there is no GPU"
        if obstacle := probe.obstacle(self.interpreter):
            log.warning("THE GPU WILL SAMPLE WITHOUT vLLM, AND FAR MORE SLOWLY: %s. %s", obstacle, INSTALL)
            return local, "vLLM does not work here"
        return vllm, "there is a GPU, and vLLM works"
