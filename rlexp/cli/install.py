from argparse import Namespace

from rlexp.config.build import validate
from rlexp.config.grammar import apply
from rlexp.core.options import Options
from rlexp.launch.install import available, install


class Install(Options):
    gpu: bool | None = None


def run(arguments: Namespace) -> None:
    names = [word for word in arguments.words if "=" not in word]
    options = validate(Install, apply({}, [word for word in arguments.words if "=" in word]), "")
    if names:
        install(names, options.gpu)
        return print("Done.")
    print("`rlexp install NAME…` sets up any of these:")
    for name, about in available().items():
        print(f"  {name:<14} {about}")
