"""The real learner on fake tensors, which have shapes and no numbers, with the paths that it takes on a GPU."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM
from trl.kernels import chunked_logprob

from rlexp.core.placement import Place
from rlexp.models.network import Network
from rlexp.training import team, weights
from rlexp.training.learner import TrlLearner


def in_4_bits(model):
    """bitsandbytes' own product, as its class of parameter cannot hold a fake tensor."""
    from bitsandbytes.autograd._functions import MatMul4Bit
    from bitsandbytes.functional import QuantState

    def forward(packed, state, x):
        return MatMul4Bit.apply(x.bfloat16(), packed.t(), None, None, state)

    for linear in (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.Linear)):
        count = linear.weight.numel()
        packed = torch.empty(count // 2, 1, dtype=torch.uint8)
        state = QuantState(torch.empty(count // 64), linear.weight.shape, None, 64, "nf4", torch.bfloat16)
        linear.weight = torch.nn.Parameter(packed, requires_grad=False)
        linear.register_buffer("scales", state.absmax)
        linear.forward = partial(forward, linear.weight, state)


def load(learner, dtype, sharded):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(learner._job.model.name), dtype=dtype)
    if learner._job.trainer.qlora:
        in_4_bits(model)
    for module in model.modules() if sharded else ():
        for name, whole in module.named_parameters(recurse=False):
            shard = distribute_tensor(whole.detach(), team.mesh(False), [Shard(0)], src_data_rank=None)
            setattr(module, name, torch.nn.Parameter(shard))
    model.tie_weights()
    return model


def peak_bytes(job, ranks, backend):
    """Of the pass over the longest row, with a full pack, gradients and Adam's moments."""
    with ExitStack() as stack:
        if ranks > 1:
            dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
            stack.callback(dist.destroy_process_group)
            stack.callback(team.mesh.cache_clear)
            stack.callback(team.sequence_group.cache_clear)
            team.mesh(False)
        # On a GPU these work in place.
        for kernel in ("_forward_tile", "_backward_tile", "_addmm_fp32"):
            stack.enter_context(patch.object(chunked_logprob, kernel, lambda *_, **__: None))
        stack.enter_context(patch.object(torch.nn.Module, "to", lambda self, *_, **__: self))  # it cannot swap them
        stack.enter_context(patch.object(Network, "_agree", lambda *_: True))
        stack.enter_context(patch.object(weights, "fingerprint", lambda _: ""))
        stack.enter_context(patch.object(TrlLearner, "_load", load))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        learner = TrlLearner(job, backend.model_copy(update={"precision": "bf16", "keep_freed_memory": False}), Place())
        learner._place = Place(gpus=("0",))
        learner.network.varlen = learner.network.fused_head = True
        tracker = MemTracker()
        tracker.track_external(learner.trl.model, *([learner._reference[1].model] if learner._reference else []))
        tracker._mod_tracker.register_user_hooks = lambda *_: None  # they allow one pass only
        with tracker:
            learner.rehearse(*job.longest)
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
