"""The data that moves from a task to a gradient."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any, Literal

from rlexp.core.secrets import redact
from rlexp.core.seeds import digest

Message = dict[str, Any]
# A teacher's logprobs for some tokens at one position, by id.
Top = dict[int, float]
Split = Literal["train", "eval"]
Finish = Literal["stop", "length"]
# How an episode ended. Those in `LIMITED` are the model's doing and are graded; the last three are not.
Status = Literal["ok", "truncated", "max_turns", "timeout", "crashed", "too_long", "unavailable", "error"]
LIMITED = ("truncated", "max_turns", "timeout", "crashed")
# The infrastructure's doing, so worth another try.
FAILED = ("error", "unavailable")
# What training did with an episode.
Fate = Literal[
    "unused", "trained", "no_signal", "masked", "filtered", "non_finite", "too_long", "error", "evaluated",
    "stale", "rolled_back", "dropped", "unavailable",
]  # fmt: skip

POLICY = "policy"
# The part of a score that is the sum of its steps' rewards.
STEPS = "steps"
# The id in the answer to a tool call that could not be read.
MALFORMED = "malformed"
# What opens a model's thinking, and what ends it. The last two are gpt-oss's and Gemma 4's.
THINKING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
)


def split_thought(text: str, starts_in_thought: bool = False) -> tuple[str, str]:
    """A reply's thinking with its tags, and what follows that."""
    for opening, closing in THINKING:
        if closing in text or opening in text:
            thought, tag, rest = text.rpartition(closing)
            return (thought + tag) or text, rest.partition(opening)[0].strip()
    return (text, "") if starts_in_thought else ("", text)


def content_text(message: Message) -> str:
    """With a mark in the place of each part that is not text."""
    content = message.get("content") or ""
    if not isinstance(content, list):
        return str(content)
    return "\n".join(part.get("text", f"[{str(part.get('type')).removesuffix('_url')}]") for part in content)


def asked_mark(task_id: str, prompt: Sequence[Message]) -> str:
    """For a task whose content was not written down, as in a row of demonstrations or an older episode log."""
    return digest(task_id, content_text(prompt[-1]) if prompt else "")


class Columns(dict[str, Any]):
    """A row's fields, under names that are trimmed and in lower case. Any spelling finds one."""

    def __init__(self, row: Mapping[str, Any] | None = None) -> None:
        super().__init__({name.strip().lower(): value for name, value in (row or {}).items()})
        self.spellings = [name.strip() for name in row or ()]

    def __missing__(self, name: str) -> Any:
        if name.lower() not in self:
            raise KeyError(name)
        return self[name.lower()]

    def adding(self, more: Mapping[str, Any]) -> "Columns":
        return Columns({name: self[name] for name in self.spellings} | dict(more))


@dataclass(frozen=True, kw_only=True)
class Task:
    """One problem. Agents see all of it but `answer` and `columns`."""

    prompt: str | list[Message]
    # A system message. It replaces the prompt's own.
    system: str = ""
    answer: Any = None
    data: dict[str, Any] = field(default_factory=dict)
    # The row that it was read from, for rewards.
    columns: Columns = field(default_factory=Columns)
    # Stable across runs. By default, a hash of the prompt.
    id: str = ""
    # Tasks with equal content are one problem, and never sit in both splits. By default, the prompt.
    content: str = ""
    # The content that the same problem has in other environments.
    aliases: tuple[str, ...] = ()
    # Where it was read from, for error messages.
    origin: str = field(default="", compare=False)
    # The row's own prompt, if `env.examples` has put turns before it.
    asked: str | list[Message] | None = None

    def __post_init__(self) -> None:
        if not self.id:
            object.__setattr__(self, "id", digest(self.prompt))
        if not self.content:
            object.__setattr__(self, "content", digest(self.prompt))

    @property
    def messages(self) -> list[Message]:
        turns = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + [dict(message) for message in turns if not (system and message["role"] == "system")]

    @property
    def marks(self) -> set[str]:
        """Two tasks that share one of these are the same, whichever file or environment they came from."""
        return {self.content, *self.aliases, asked_mark(self.id, self.messages)}

    @property
    def label(self) -> str:
        return f"task {self.id} ({self.origin})" if self.origin else f"task {self.id}"

    def without_answer(self) -> "Task":
        return replace(self, answer=None, columns=Columns())


@dataclass(frozen=True, kw_only=True)
class Score:
    value: float
    reason: str = ""
    parts: dict[str, float] = field(default_factory=dict)
    correct: bool | None = None
    extracted: str | None = None
    # One spelling for all answers that equal the extracted one. Votes are counted by it.
    canonical: str | None = None
    # For roles that earn something other than `value`.
    roles: dict[str, float] = field(default_factory=dict)

    def is_right(self, threshold: float | None = None) -> bool | None:
        """By the threshold, or else by the verdict. A reward such as 0.4 that has none is neither right nor wrong."""
        if threshold is not None:
            return self.value >= threshold
        if self.correct is not None:
            return self.correct
        return self.value == 1 if self.value in (-1, 0, 1) else None

    @property
    def right(self) -> bool:
        """For those who need a yes or a no: a reward that is neither counts if it is above 0."""
        verdict = self.is_right()
        return self.value > 0 if verdict is None else verdict


@dataclass(frozen=True, kw_only=True)
class Step:
    """An environment's answer to one reply."""

    # Text becomes a user message.
    observation: str | list[Message] = ""
    reward: float = 0.0
    done: bool = False


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """What a remote environment or a teacher says of a call. A list is empty, or has an entry for each token."""

    # In place of those that the rewards give.
    advantages: Sequence[float] = ()
    # Learn these tokens as a demonstration, whatever they earned.
    imitate: bool = False
    # The teacher's logprob less the sampler's, and less the step's mean of that.
    gaps: Sequence[float] = ()
    top: Sequence[Top] = ()

    def __bool__(self) -> bool:
        return any(self.advantages) or self.imitate or any(self.gaps) or any(self.top)


@dataclass(frozen=True, kw_only=True)
class Call:
    """One model call. `ids`, `logprobs` and `versions` have an entry for each sampled token."""

    role: str = POLICY
    messages: list[Message] = field(default_factory=list)
    tools: Sequence[Message] = ()
    text: str = ""
    # The text as a chat message, with its tool calls parsed.
    reply: Message = field(default_factory=dict)
    finish: Finish = "stop"
    # The stop text that ended it, if one did.
    stopped_by: str = ""
    # Whether it ran into a limit that its agent set. The episode then goes on as if the reply had ended.
    capped: bool = False
    # What the environment's `step` gave for it.
    reward: float = 0.0
    # Whether the chat template had already opened a thinking block.
    starts_in_thought: bool = False
    # The names of the special tokens in `text`.
    special: Sequence[str] = ()
    prompt_ids: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    # A chat endpoint gives no ids, only counts: of the prompt's tokens and the reply's.
    counted: tuple[int, int] = (0, 0)
    # What it was sampled at. None stands for the run's.
    temperature: float | None = None
    guidance: Guidance = Guidance()

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_ids) or self.counted[0]

    @property
    def tokens(self) -> int:
        return len(self.ids) or self.counted[1]


@dataclass(frozen=True, kw_only=True)
class Charge:
    """One entry of an episode's ledger: a use of a model or a tool."""

    name: str
    dollars: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """One role's calls, each of which starts with the tokens of the one before."""

    role: str
    calls: list[Call]

    @property
    def ids(self) -> list[int]:
        return self.calls[-1].prompt_ids + self.calls[-1].ids


@dataclass(kw_only=True, eq=False)
class Episode:
    """One attempt at a task. `score` is None when it could not be scored, and `error` says why."""

    task: Task
    response: str = ""
    calls: list[Call] = field(default_factory=list)
    ledger: list[Charge] = field(default_factory=list)
    # What `Environment.open` yielded; None again once the episode is scored.
    state: Any = None
    status: Status = "ok"
    # Whether it only measures the model. A benchmark then uses its official metric, even one that can be gamed.
    in_evaluation: bool = False
    score: Score | None = None
    error: str = ""
    # The limit that it hit or how its agent crashed, in words.
    ending: str = ""
    fate: Fate = "unused"
    # The mean over its trained calls. It stays 0 if it is in no update.
    advantage: float = 0.0
    # That of each trained call, by its place among the calls.
    call_advantages: dict[int, float] = field(default_factory=dict)
    # What the environment said after the last call, which the model never saw.
    last_observation: list[Message] = field(default_factory=list)
    # Until the agent had its response, waiting for the sampler included.
    seconds: float = 0
    # What scoring the episode leaves for scoring its group. It must pickle, and is not stored.
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """How many tokens were sampled."""
        return sum(call.tokens for call in self.calls)

    @property
    def dollars(self) -> float:
        return math.fsum(charge.dollars for charge in self.ledger)

    @property
    def latency(self) -> float:
        """The seconds that other models and tools took."""
        return math.fsum(charge.seconds for charge in self.ledger)

    @property
    def cut_off(self) -> bool:
        """Whether it hit a limit or crashed, also when it then failed to be scored."""
        return self.status in LIMITED or bool(self.ending)

    @property
    def final(self) -> str:
        """What follows the response's thinking block. Empty if the thinking never ended."""
        last = self.calls[-1] if self.calls else Call()
        return split_thought(self.response, last.starts_in_thought and last.text == self.response)[1]

    @property
    def unscored_fate(self) -> Fate:
        if self.status == "too_long" or self.status == "unavailable":
            return self.status
        return "dropped" if self.status in LIMITED else "error"

    def fail(self, error: str, status: Status = "error") -> None:
        """Leaves the episode unscored. The first error is the one that is kept."""
        self.score = None
        if not self.error:
            self.status = status
            self.error = redact(error)


def trajectories(episode: Episode) -> list[Trajectory]:
    """Chains the calls by their token ids, never by their text."""
    chains: list[Trajectory] = []
    for call in (call for call in episode.calls if call.ids):
        for chain in reversed(chains):
            ids = chain.ids
            if chain.role == call.role and call.prompt_ids[: len(ids)] == ids:
                chain.calls.append(call)
                break
        else:
            chains.append(Trajectory(role=call.role, calls=[call]))
    return chains


@dataclass(frozen=True, kw_only=True)
class Group:
    """The episodes of one task: the unit of work."""

    episodes: list[Episode]
    id: str = ""
    source: str = ""
    split: Split = "train"
    # From its start to its last score.
    seconds: float = 0
    # The episodes that adaptive sampling left out.
    skipped: int = 0

    def as_whole(self) -> "Group":
        """For means, in which every task should weigh the same: its episodes stand in for the skipped ones."""
        episodes = list(islice(cycle(self.episodes), len(self.episodes) + self.skipped))
        return replace(self, episodes=episodes, skipped=0)

    @property
    def oldest_version(self) -> int | None:
        """Of the weights that sampled its tokens."""
        return min((call.versions[0] for e in self.episodes for call in e.calls if call.versions), default=None)

    @property
    def rewards(self) -> list[float]:
        """Of the episodes that have a score."""
        return [episode.score.value for episode in self.episodes if episode.score]

    @property
    def rewards_differ(self) -> bool:
        """For any role."""
        scores = (episode.score for episode in self.episodes if episode.score)
        return len({(score.value, *sorted(score.roles.items())) for score in scores}) > 1


@dataclass(frozen=True, kw_only=True)
class Row:
    """One training sequence. The lists after `ids` have an entry for each token in the loss.

    Weights are final: every learner computes Σ weight × loss, however it cuts the batch.
    """

    ids: list[int]
    positions: list[int]
    # Both are empty in a row that is only scored.
    weights: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    # Empty if the sampler's are not known. The row then counts as sampled from the learner's weights.
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    # None stands for the run's.
    temperature: float | None = None
    # If not empty, each token's loss also has the KL to these, times `trainer.distill_weight`.
    top: list[Top] = field(default_factory=list)
    # The learner's, from before the step's first update. Empty when a step has only one.
    old_logprobs: list[float] = field(default_factory=list)
    # The place of its episode among those of the step.
    episode: int = 0
