import asyncio
from argparse import Namespace

from rlexp.config.build import validate
from rlexp.config.grammar import apply, key_of
from rlexp.core.errors import UserError, suggest

KINDS = ("env", "buffer", "gateway")


def run(arguments: Namespace) -> None:
    kind, *overrides = arguments.words or [""]
    if kind not in KINDS:
        raise UserError(f"Say what to serve, as in `rlexp serve env env=gsm8k serve.url=URL`. {suggest(kind, KINDS)}")
    if arguments.multirun:
        raise UserError("A service is no sweep. Leave out -m, and start one for each.")
    if kind == "buffer":
        from rlexp.jobs.serve.buffer import BufferOptions, serve_buffer

        return asyncio.run(serve_buffer(validate(BufferOptions, apply({}, overrides), "")))
    from rlexp.cli.hydra_flags import print_config
    from rlexp.jobs.serve.env import serve_env
    from rlexp.jobs.serve.gateway import serve_gateway
    from rlexp.plan.overrides import load_settings

    keys = set(map(key_of, overrides))
    if idle := keys & {"resume", "output_dir", "dry_run"}:
        raise UserError(f"`rlexp serve {kind}` keeps no run, so {min(idle)} has no effect. Leave it out.")
    # So that the gateway takes no token limit from the default environment's file.
    settings = load_settings((["env=remote"] if kind == "gateway" else []) + overrides, arguments.config_dir, "serve")
    if arguments.cfg:
        return print_config(settings, arguments)
    asyncio.run(
        serve_gateway(settings) if kind == "gateway" else serve_env(settings, bool(keys & {"model", "model.name"}))
    )
