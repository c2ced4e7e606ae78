"""What rlexp adds to a vLLM server. It runs in vLLM's environment, and so does not import rlexp."""

import hmac
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

Named = Iterable[tuple[str, torch.Tensor]]
_links: dict[tuple[str, int], "_Link"] = {}


class Worker:
    """For --worker-extension-cls. vLLM mixes it into each of its workers."""

    model_runner: Any
    device: torch.device
    rank: int

    def rlexp_count(self) -> list[int]:
        return [self.rank]

    def rlexp_load(self, folder: str) -> None:
        self._rlexp_reload(_stored(folder))

    def rlexp_receive(self, host: str, port: int, receivers: int) -> None:
        if (host, port) not in _links:
            _links[host, port] = _Link(host, port, 1 + self.rank, 1 + receivers)
        self._rlexp_reload(_links[host, port].receive(self.device))

    def _rlexp_reload(self, tensors: Named) -> None:
        from vllm.config import set_current_vllm_config

        model = self.model_runner.get_model()
        sinks: dict[str, torch.Tensor] = {}
        if type(model).__name__ == "GptOssForCausalLM":
            tensors = _for_gpt_oss(tensors, sinks)
        with _all_experts_loaded(model):
            self.reload_weights(weights_iterator=tensors)  # type: ignore[attr-defined]
        with set_current_vllm_config(self.vllm_config):  # type: ignore[attr-defined]
            if sinks:
                model.load_weights(sinks.items())
            if self.device.type == "cpu":
                _pack_again(model)


@contextmanager
def _all_experts_loaded(model: Any) -> Iterator[None]:
    """vLLM refuses any other name that it does not know, but passes over an expert's, and keeps the old weights."""
    plain = model.load_weights
    loaded: set[str] = set()

    def load_weights(tensors: Named) -> set[str]:
        loaded.update(plain(tensors) or (name for name, _ in model.named_parameters()))  # some models do not say
        return loaded

    model.load_weights = load_weights
    try:
        yield
    finally:
        del model.load_weights
    layers = {name.partition(".experts.")[0] for name, _ in model.named_parameters() if ".experts." in name}
    if missed := layers - {name.partition(".experts.")[0] for name in loaded if name.endswith("w2_weight")}:
        raise RuntimeError(f"vLLM did not take the experts of {min(missed)}. Start it without --enable-lora.")


def _for_gpt_oss(tensors: Named, sinks: dict[str, torch.Tensor]) -> Named:
    """vLLM's loader copies stacked experts, and before 0.34 sinks, in a way that a reload loses without an error."""
    for name, tensor in tensors:
        path, _, last = name.rpartition(".")
        if last == "sinks":
            sinks[name] = tensor
        if path.endswith(".experts"):
            yield from ((f"{path}.{expert}.{last}", own) for expert, own in enumerate(tensor))
        else:
            yield name, tensor


def _pack_again(model: torch.nn.Module) -> None:
    """A reload leaves out what the CPU's kernels do to experts, and to a tied head, which gets no tensor of its own."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    module: Any
    for module in model.modules():
        if isinstance(module, ParallelLMHead) and hasattr(module, "cpu_linear"):
            module.quant_method.process_weights_after_loading(module)
        elif hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)


def _stored(folder: str) -> Named:
    from safetensors import safe_open

    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


class _Link:
    def __init__(self, host: str, port: int, rank: int, size: int) -> None:
        self._store = dist.TCPStore(host, port, timeout=timedelta(seconds=120))
        self._seat = (rank, size)
        self._plan = json.loads(self._store.get("plan"))

    @cached_property
    def _group(self) -> Any:
        timeout = timedelta(seconds=self._plan["timeout"])
        if self._plan["device"] != "cuda":
            return dist.ProcessGroupGloo(self._store, *self._seat, timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(self._store, *self._seat, options)

    def receive(self, gpu: torch.device) -> Named:
        device = gpu if self._plan["device"] == "cuda" else "cpu"
        self._store.add("listening", 1)
        for name, shape, dtype in self._plan["tensors"]:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            self._group.broadcast(tensor, 0).wait()
            yield name, tensor


class Guard:
    """For --middleware. vLLM's own key leaves open the routes that change weights."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        from starlette.responses import Response

        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        allowed = scope["type"] == "lifespan" or hmac.compare_digest(given, self._expected)
        await (self._app if allowed else Response(status_code=401))(scope, receive, send)
