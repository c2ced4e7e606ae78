"""Gathers what the rules need to know of a run's model, machine and tasks. No weights are read."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from statistics import fmean

from rlexp.core.errors import UserError, at
from rlexp.core.machine import gpu_bytes, memory_bytes
from rlexp.core.records import THINKING, Episode, Group, Score, Task, content_text
from rlexp.core.waiting import gather
from rlexp.models.adapters import holder_of
from rlexp.models.auto import auto_class, config_of
from rlexp.models.chat import ChatFormat, opens_thinking, unloadable
from rlexp.models.vllm.settings import CROWDED_SHARE
from rlexp.plan.autos import WARM_START, suggestions
from rlexp.plan.memory import Footprint, Shape
from rlexp.plan.placement import Placement
from rlexp.plan.rules import Facts, TaskFacts
from rlexp.plan.settings import Settings
from rlexp.plan.tasks import FIXED_SEED, MAX_CHECKED, RunTasks
from rlexp.rewards.verifier import Verifier
from rlexp.rollout.demonstrator import Demonstrator
from rlexp.rollout.grader import Grader
from rlexp.rollout.opening import OpenSource
from rlexp.rollout.source_spec import SourceSpec
from rlexp.rollout.tasks import Tasks
from rlexp.runs.trained_on import unseen

# Of each source: the demonstrations that are measured, those that are scored, and the prompts that are measured.
SAMPLE = 256
SCORED = 8
PROMPTS = 32
# An iterator that trainer.epochs goes over must end before this.
MOST_COUNTED = 100_000
# A template that reads one of these belongs to a model that can think.
_MAY_THINK = re.compile(r"enable_thinking|reasoning_effort|thinking_mode|<think>|\[THINK\]")


def gather_facts(settings: Settings, run_tasks: RunTasks | None, placement: Placement, chat: ChatFormat) -> Facts:
    """Preflight goes on without tasks that it could not read."""
    tasks = {}
    for spec in settings.sources:
        with spec.naming_it():
            training = run_tasks.training.get(spec.name) if run_tasks else None
            tasks[spec.name] = _task_facts(spec, training, chat, counts_all=bool(settings.trainer.epochs))
    shape = None
    with suppress(*() if settings.backend.loads_model else (UserError,)):  # a service may know newer models
        shape = shape_of(settings)
    longest = max(own.longest_prompt for own in tasks.values())
    held_out = [len(unseen(own, run_tasks.seen)) for own in run_tasks.evaluable.values()] if run_tasks else []
    return Facts(
        thinks=_thinks(settings, chat),
        context=chat.context,
        gpus=placement.learner_gpus,
        hosted=settings.backend.hosted,
        tasks=tasks,
        mixed=bool(settings.run.sources) or settings.serves,
        evaluated={entry["name"]: suggestions(entry["env"]) for entry in settings.tree["eval"]["envs"]},
        held_out=None if settings.serves else max(held_out, default=0),
        no_warm_start=_no_warm_start(settings, placement, any(own.demonstrations for own in tasks.values())),
        shape=shape,
        footprint=_footprint(settings, placement, shape, longest) if shape and settings.backend.loads_model else None,
    )


async def without_unpaid(
    facts: Facts, specs: list[SourceSpec], tasks: RunTasks, opened: dict[str, OpenSource], chat: ChatFormat
) -> Facts:
    """Demonstrations are written for the verifier. If another reward does not pay them, they say nothing of a reply."""
    for spec in specs:
        own = facts.tasks[spec.name]
        if isinstance(spec.reward, Verifier) or not spec.is_sampled or not own.demonstrations or facts.is_toy(own):
            continue
        first = islice(tasks.to_look_at(spec).epoch(0), SCORED)
        scores = await gather(score_demonstration(spec, opened[spec.name].grader, task, chat) for task in first)
        if not any(score and score.right for score in scores):
            unpaid = {spec.name: replace(own, demonstrations=())}
            why = facts.no_warm_start or "the reward does not pay the demonstrations"
            facts = replace(facts, tasks={**facts.tasks, **unpaid}, no_warm_start=why)
    return facts


async def score_demonstration(spec: SourceSpec, grader: Grader, task: Task, chat: ChatFormat) -> Score | None:
    """By the run's own reward. None if the task has none, or it could not be scored."""
    return await score_reply(spec, grader, task, chat, reply) if (reply := spec.demonstration(task)) else None


async def score_reply(
    spec: SourceSpec, grader: Grader, task: Task, chat: ChatFormat, reply: str, in_evaluation: bool = False
) -> Score | None:
    call = Demonstrator(spec.name, chat).call(task.messages, {"role": "assistant", "content": reply}, [])
    episode = Episode(task=task, calls=[call], response=reply, in_evaluation=in_evaluation)
    await grader.episode(episode)
    await grader.group(Group(episodes=[episode], source=spec.name, split="eval"))
    return episode.score


def _task_facts(spec: SourceSpec, training: Tasks | None, chat: ChatFormat, counts_all: bool) -> TaskFacts:
    suggested = suggestions(spec.nodes["env"])
    if not training:
        return TaskFacts(suggested=suggested)
    tasks = training.seeded(FIXED_SEED)
    size = tasks.size()
    most = MAX_CHECKED if size < math.inf else MOST_COUNTED if counts_all else SAMPLE
    sample = list(islice(tasks.epoch(0), most))
    replies = [reply for reply in map(spec.known_reply, sample[:SAMPLE]) if reply]
    by_length = sorted(sample, key=lambda task: -sum(len(content_text(message)) for message in task.messages))
    lengths = (len(_prompt_ids(task, chat)) for task in by_length)
    # One that fills the context is left out of the run.
    longest = list(islice((length for length in lengths if length < (chat.context or math.inf)), 4))
    prompts = [_prompt_ids(task, chat) for task in sample[:PROMPTS]]
    shared = (
        sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, zip(*prompts, strict=False)))
        if len(prompts) > 1
        else 0
    )
    return TaskFacts(
        training=len(sample) if len(sample) < most else size,
        own_prompt=min(fmean(map(len, prompts)) - shared, max(longest, default=1)),
        longest_prompt=max(longest, default=1),
        demonstrations=[len(chat.encode(reply)) + 1 for reply in replies],  # with the end token
        suggested=suggested,
    )


def _prompt_ids(task: Task, chat: ChatFormat) -> list[int]:
    with at(task.origin or task.label):
        return chat.encode(chat.render(task.messages))


def _thinks(settings: Settings, chat: ChatFormat) -> bool:
    """By its template. A pilot sees whether it really does."""
    prompt = chat.render([{"role": "user", "content": "Hello"}])
    if opens_thinking(prompt):
        return True
    closed = prompt.rstrip().endswith(tuple(closing for _, closing in THINKING))
    switched_off = settings.model.chat_template_kwargs.get("enable_thinking") is False
    return not (closed or switched_off) and bool(_MAY_THINK.search(str(chat.tokenizer.chat_template)))


def _no_warm_start(settings: Settings, placement: Placement, has_demonstrations: bool) -> str:
    if settings.trainer.is_supervised:
        return "the run is supervised"
    if settings.run.sources or settings.serves:
        return "it takes one environment, and no services"
    if not has_demonstrations:
        if not settings.sources[0].has_plain_agent:
            return "the agent words its own prompts, to which a demonstration is no reply"
        return "there are no whole demonstrations, and a bare result would teach the model to skip its reasoning"
    if settings.backend.sampler or placement.sampler.outside_urls:
        return "a service or a server of your own cannot start from its model"
    if settings.trainer.has_teacher and WARM_START in settings.open:
        return "the teacher gives every group signal"
    return ""


def shape_of(settings: Settings) -> Shape:
    import torch

    model = holder_of(settings.model)
    targets = settings.trainer.lora_targets
    try:
        whole = config_of(model)
        with torch.device("meta"):
            empty = auto_class(whole).from_config(whole, trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError) as error:
        raise unloadable(model, error) from error
    config = whole.get_text_config()
    config.allow_global_per_layer_attribute_access = True  # where layers differ, the usual one will do for an estimate
    adapted = [
        sum(parameter.shape)
        for name, parameter in empty.named_parameters()
        if parameter.dim() == 2
        and (name.split(".")[-2] in targets or not (targets or config.vocab_size in parameter.shape))
    ]
    stacked = {name: own.shape for name, own in empty.named_parameters() if ".experts." in name and own.dim() == 3}
    if not targets:  # PEFT doubles the rank of a fused pair
        adapted += [size[0] * (size[1] + size[2]) * (2 if "gate_up" in name else 1) for name, size in stacked.items()]
    head_layer = empty.get_output_embeddings()
    linears = [one for one in empty.modules() if isinstance(one, torch.nn.Linear) and one is not head_layer]
    heads = _most(config, "num_attention_heads") or 1
    head = _most(config, "head_dim") or config.hidden_size // heads
    each_expert = _most(config, "moe_intermediate_size") or _most(config, "intermediate_size")
    experts = _most(config, "num_experts_per_tok") * each_expert if stacked else 0
    return Shape(
        parameters=empty.num_parameters(),
        adapted=sum(adapted),
        quantizable=sum(linear.weight.numel() for linear in linears),
        in_experts=sum(size.numel() for size in stacked.values()),
        routed=_most(config, "num_experts_per_tok"),
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=heads,
        inner=experts or _most(config, "intermediate_size") or 4 * config.hidden_size,
        vocabulary=config.vocab_size,
        cached=2 * config.num_hidden_layers * (_most(config, "num_key_value_heads") or heads) * head,
        recurrent=sum(map(_state_size, empty.modules())),
        context=getattr(config, "max_position_embeddings", None) or 0,
    )


def _state_size(module: object) -> int:
    """Of a gated delta rule or a Mamba-2 mixer, and 0 for other modules. A convolution's is too small to count."""
    sizes = (("num_v_heads", "head_k_dim", "head_v_dim"), ("num_heads", "head_dim", "ssm_state_size"))
    found = ([getattr(module, name, 0) for name in own] for own in sizes)
    return max((math.prod(own) for own in found if all(own)), default=0)


def _most(config: object, name: str) -> int:
    """A config may leave a size out, or give one for each layer."""
    size = getattr(config, name, None) or 0
    return max(size) if isinstance(size, list | tuple) else size


def device_bytes(settings: Settings, gpus: int) -> float | None:
    """Of one of the job's GPUs, or without any of its machine. None if that cannot be known here."""
    site = settings.cluster
    if not gpus:
        return site.memory_gb * 2**30 if site.memory_gb else memory_bytes()
    return site.gpu_gb * 1e9 if site.gpu_gb else gpu_bytes(gpus)


def _footprint(settings: Settings, placement: Placement, shape: Shape, prompt_tokens: int) -> Footprint:
    """The rules fill in what is derived."""
    server = placement.sampler.server() if placement.gpus else None
    if server and not server.share and settings.run.models:  # a teacher or a judge may need the GPU too
        server = replace(server, share=CROWDED_SHARE)
    return Footprint(
        shape=shape,
        room=device_bytes(settings, placement.learner_gpus),
        gpus=placement.learner_gpus,
        ranks=placement.ranks,
        sequence_parallel=getattr(settings.backend, "sequence_parallel", 1),
        width=2 if settings.backend.uses_bf16(bool(placement.learner_gpus)) else 4,
        lora_rank=settings.trainer.lora_rank,
        qlora=settings.trainer.qlora,
        optimizer_bytes=settings.trainer.optimizer_bytes,
        has_reference=bool(settings.trainer.kl),
        prompt_tokens=prompt_tokens,
        episode_tokens=max(source.env.max_episode_tokens or 0 for source in settings.sources),
        cache_tokens=placement.sampler.cached_tokens,
        max_batch=placement.sampler.capacity if placement.sampler.cached_tokens else 0,
        server=server,
    )
