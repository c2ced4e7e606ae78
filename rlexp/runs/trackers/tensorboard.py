from importlib.util import find_spec

from rlexp.core.errors import UserError
from rlexp.runs.trackers.base import Point, Tracker


class TensorBoard(Tracker):
    label = "TensorBoard"

    @classmethod
    def check(cls) -> None:
        if not find_spec("tensorboard"):
            raise UserError("tracker=tensorboard needs its package. Run: pip install tensorboard")

    def open(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What a resume rolled back is hidden.
        self._writer = SummaryWriter(str(self.subject.folder / "tensorboard"), purge_step=self.subject.step + 1)

    def log(self, point: Point) -> None:
        for name, value in point.metrics.items():
            self._writer.add_scalar(name, value, point.step, point.time)
        self._writer.flush()

    def close(self, status: str) -> None:
        if verdict := self.subject.verdict():
            self._writer.add_text("verdict", verdict["text"])
        self._writer.close()
