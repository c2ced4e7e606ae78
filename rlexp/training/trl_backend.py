"""`backend=trl`. It imports torch only when it opens."""

from importlib.metadata import version
from pathlib import Path

from rlexp.core.errors import UserError
from rlexp.core.models import Learner
from rlexp.core.placement import Cluster
from rlexp.models import allocator
from rlexp.models.compute import compute
from rlexp.training.backend import Job, TrlSettings

TESTED = {"trl": "1.20", "transformers": "5.27"}


class Trl(TrlSettings):
    """Trains with the model set-up and the loss of TRL's GRPOTrainer, on one rank or several."""

    def prepare(self) -> None:
        found = {name: version(name) for name in TESTED}
        if any(not found[name].startswith(f"{tested}.") for name, tested in TESTED.items()):
            installed = " and ".join(f"{name} {number}" for name, number in found.items())
            pins = " ".join(f"'{name}=={tested}.*'" for name, tested in TESTED.items())
            raise UserError(f"backend=trl is not tested with {installed}. Run: pip install {pins}")
        if self.keep_freed_memory:
            allocator.use_one_heap()

    def check_checkpoint(self, checkpoint: Path) -> None:
        from rlexp.training import state

        state.read(checkpoint)

    async def open(self, job: Job, cluster: Cluster) -> Learner:
        from rlexp.training.ranks import Ranks, load_learner

        gpus = self.gpus_of(cluster.gpus)
        if (count := self.ranks_on(gpus)) == 1 and (place := cluster.here(gpus)):
            return await load_learner(job, self, place)
        workers = [cluster.worker(f"learner rank {rank}", gpus=min(1, gpus), share=count) for rank in range(count)]
        return await Ranks.open(workers, job, self)

    async def export(self, job: Job, checkpoint: Path, folder: Path, as_adapter: bool = False) -> None:
        def write() -> None:
            from rlexp.training.export import export_checkpoint

            export_checkpoint(job, checkpoint, folder, as_adapter)

        await compute(write, "the export", "the memory that other programs take")

    async def export_adapter(self, job: Job, checkpoint: Path, folder: Path) -> None:
        await self.export(job, checkpoint, folder, as_adapter=True)
