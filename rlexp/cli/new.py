import shlex
from argparse import Namespace
from pathlib import Path
from typing import Literal

from rlexp.cli.skeleton import write_plugin
from rlexp.config.build import validate
from rlexp.config.grammar import apply
from rlexp.core.errors import UserError
from rlexp.core.options import Options


class New(Options):
    kind: Literal["single_turn", "multi_turn", "tool"] = "single_turn"


def run(arguments: Namespace) -> None:
    names = [word for word in arguments.words if "=" not in word]
    options = validate(New, apply({}, [word for word in arguments.words if "=" in word]), "")
    if len(names) != 1:
        raise UserError("Name the environment, as in `rlexp new counting`.")
    folder = Path(names[0]).expanduser()
    module = write_plugin(folder, options.kind)
    place = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    print(
        f"Wrote {folder}. Its tasks and verifier are in {module}.\n\n"
        f"  pip install --editable {place}\n  rlexp check env={folder.name}\n  rlexp env={folder.name}"
        + (" model=qwen2.5-0.5b    # or another that calls tools" if options.kind == "tool" else "")
    )
