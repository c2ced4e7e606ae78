import os
from importlib.util import find_spec
from pathlib import Path

from rlexp.core.errors import UserError, shorten
from rlexp.runs.trackers.base import Point, Tracker


class Wandb(Tracker):
    label = "W&B"

    @classmethod
    def check(cls) -> None:
        found = find_spec("wandb")
        if not (found and found.origin):  # its own output folder, wandb/, also passes for a package
            raise UserError("tracker=wandb needs its client. Run: pip install wandb")
        keyed = os.environ.keys() & {"WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"}
        logged_in = keyed or Path(os.environ.get("NETRC", "~/.netrc")).expanduser().is_file()
        if not logged_in and os.environ.get("WANDB_MODE") not in ("offline", "dryrun", "disabled"):
            raise UserError("tracker=wandb has no key. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline.")

    def open(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        subject = self.subject
        self._run = wandb.init(
            id=subject.id,
            resume="allow",
            reinit="create_new",
            name=subject.name,
            group=subject.sweep,
            tags=[shorten(f"{name}={value}", 64) for name, value in subject.tags.items()],
            project=os.environ.get("WANDB_PROJECT", "rlexp"),
            dir=subject.folder,
            settings=wandb.Settings(console="off", save_code=False, login_timeout=1),
        )
        self._run.config.update(subject.config, allow_val_change=True)
        # W&B's own step may only rise, and a resumed run does steps again.
        self._run.define_metric("*", step_metric="step")

    def log(self, point: Point) -> None:
        self._run.log(point.metrics | {"step": point.step})

    def close(self, status: str) -> None:
        self._run.summary.update({f"verdict/{name}": value for name, value in self.subject.verdict().items()})
        self._run.finish(exit_code=1 if status in ("failed", "interrupted") else 0)
