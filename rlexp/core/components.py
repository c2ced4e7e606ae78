"""What a plugin subclasses. A component's annotated attributes are its typed config options."""

from collections.abc import AsyncIterator, Awaitable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rlexp.core.chat_models import ChatModel
from rlexp.core.errors import Misconfigured, UserError
from rlexp.core.options import Options
from rlexp.core.records import POLICY, Call, Episode, Group, Message, Score, Split, Task
from rlexp.core.sandbox import Kit, Sandbox
from rlexp.core.state import OFFERS, Offers

Verdict = Score | float | bool
# One response, or the replies of a whole episode in turn. A message may hold tool calls.
Solution = str | Sequence[str | Message]


def offers_of(env: "Environment", task: Task, state: Any) -> list[str]:
    """A document in the task's data is there for an agent that wants it, and binds no other."""
    found = Offers.of(state).names if env.offers is None else list(env.offers)
    if not set(found) <= set(OFFERS):
        raise Misconfigured(f"{type(env).__name__}.offers is {env.offers!r}. Make it a list of {', '.join(OFFERS)}.")
    return found + (["data.document"] if isinstance(task.data.get("document"), str) else [])


@dataclass
class Clock:
    """How many of a run's steps are done."""

    step: int = 0
    steps: int = 0


class Retriever(Protocol):
    async def search(self, query: str) -> list[str]:
        """The best passages first. Raises `Fault` if it cannot answer."""


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a run lends to its components."""

    env: "Environment"
    sandbox: Sandbox
    clock: Clock = field(default_factory=Clock)
    # What the agent needs in each box that the environment opens for it.
    kits: Sequence[Kit] = ()
    models: Mapping[str, ChatModel] = field(default_factory=dict)

    # None unless the run has `retrieval.corpus` or `retrieval.url`.
    retriever: Retriever | None = None

    def model(self, name: str) -> ChatModel:
        """An entry of the `models` map."""
        if name not in self.models:
            raise UserError(
                f"This needs the model `{name}`. Set models.{name}.base_url=URL and models.{name}.name=MODEL."
            )
        return self.models[name]


class Component(Options):
    async def setup(self, resources: Resources) -> None:
        """Runs once, before any episode. Raise `UserError` if something needed is missing."""

    async def teardown(self) -> None:
        """Runs once at the end, also after a failure."""


class McpServer(Options):
    """An MCP server whose tools the model may call. Each episode has a session of its own."""

    command: list[str] = []
    """A program that speaks MCP on stdin and stdout. It runs as you, outside the sandbox."""
    url: str = ""
    """Or the address of one that speaks streamable HTTP."""
    pass_env: list[str] = []
    """The names of environment variables to hand to the program."""

    @model_validator(mode="after")
    def _has_one_way(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server needs either `command` or `url`")
        return self


class Card(Options):
    """What `rlexp list benchmarks` says of an entry."""

    category: str
    needs: list[str] = []
    """Besides its data, as in [vision, judge]."""
    run_on_real_rows: bool = False
    checked_against: str = ""
    """The card or loader that its id, splits and columns agree with."""


class Suggested(Options):
    """What an environment's config file suggests for settings that are `auto`."""

    max_tokens: PositiveInt | None = None
    """The token limit of `rlexp eval`, and the most that training derives, unless the model thinks."""
    toy: bool = False
    """These were tuned for the generated tasks and a model below 0.2B. They hold as they are there, and only there."""
    steps: PositiveInt | None = None
    """For a toy."""
    lr: PositiveFloat | None = None
    """For a toy, with all weights trained."""


class Environment(Component):
    """Tasks and their verifier, shared by all rollouts."""

    # Most environments define `tasks` and `verify`. One with turns, tools or a sandbox adds `open`.

    def tasks(self, split: Split) -> Iterable[Task]:
        """The same tasks on every call. A training list is shuffled; a training iterator may be endless."""
        raise NotImplementedError(f"{type(self).__name__} must define tasks(split)")

    def verify(self, episode: Episode) -> Verdict | Awaitable[Verdict]:
        """Grades `episode.response`. May be async. Raise if no grade can be given.

        The rewards of `step` are added to it. An environment that has those can leave this out.
        """
        if Offers.of(episode.state).step or self.defines("verify_group"):
            return 0.0
        instead = f", or {type(episode.state).__name__} step(response)" if episode.state is not None else ""
        raise NotImplementedError(f"{type(self).__name__} must define verify(episode){instead}")

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Any]:
        """One episode's state. It stays open until the episode is scored.

        The default agent looks there for `tools`, a list of functions, and for `step(response) -> Step`, or else for
        a loop of the environment's own: `async solve(policy)`. Agents that work in a sandbox look for `box`.
        `reference()` gives the best next reply, where that depends on how the episode has gone.
        """
        yield None

    # The options that every environment has.

    alias: str = Field(default="", pattern=r"^[\w.-]*$")
    """Its name in logs and results. By default, the one that chose it."""
    card: Card | None = None
    """Makes it an entry of `rlexp list benchmarks`."""
    suggested: Suggested = Suggested()
    on_limit: Literal["auto", "zero", "score", "drop"] = "auto"
    """An episode that hit a limit gets 0 (less, if wrong replies do), is scored as it stands, or is left out of
    training. `auto` scores it for a TRL or verl reward, and is otherwise `zero`."""
    max_turns: PositiveInt = 50
    """Model calls in an episode, of all roles."""
    max_episode_tokens: PositiveInt | None = None
    """The longest that a conversation may grow, prompt included, and the most that an episode may sample."""
    max_seconds: PositiveFloat = 1800
    """The time limit of an episode. Waiting for the model does not count."""
    setup_timeout: PositiveFloat = 1800
    """Seconds for an episode's set-up and teardown together. Past that it is an error."""
    concurrency: PositiveInt | None = None
    """Episodes that are open at once. By default, all that a step asks for."""
    tools: list[str] = []
    """Functions that the model may call, each as FILE.py:NAME."""
    mcp: list[McpServer] = []
    """MCP servers, as in [{command: [python, server.py]}]."""
    tool_timeout: PositiveFloat = 120
    """Seconds for one tool call. A slower one goes back to the model as an error."""
    max_output: int = Field(default=8000, ge=100)
    """Characters of a tool's output or an observation that the model sees. The middle of more is cut, visibly."""
    full_reward: float = 1
    """For `rlexp check`: what the reference solution must earn."""
    guess_reward: float = 0
    """For `rlexp check`: what a reply that ignores the task may earn on average."""
    answer_in_prompt: bool = False
    """For `rlexp check`: the answer is meant to be in the prompt, as in a reading task."""

    # Which of `OFFERS` an agent must be able to use. By default, all that an opened state has.
    offers: ClassVar[Collection[str] | None] = None
    # Whether `verify` gets the response with its thinking block, for a parser that expects one.
    verifies_thinking: ClassVar[bool] = False

    # The rest is optional.

    def all_tasks(self) -> Iterable[Task]:
        """What `rlexp eval` scores. Where training holds out a share of one set of tasks, it is that whole set."""
        return self.tasks("eval")

    def prepare_group(self, tasks: list[Task]) -> Sequence[Task]:
        """Gets the task of each episode of a group before any starts, and returns those to play. Keep their `id`."""
        return tasks

    def verify_group(self, group: Group) -> Sequence[Verdict | None] | Awaitable[Sequence[Verdict | None]]:
        """For a verifier that compares episodes. It is to `verify` what a reward's `score_group` is to `score`."""
        return [episode.score for episode in group.episodes]

    def adapt(self, task: Task, progress: dict[str, Any]) -> Task:
        """A curriculum: the task to train on, in place of the one that was drawn."""
        return task

    def observe(self, group: Group, progress: dict[str, Any]) -> None:
        """A curriculum: sees each group that a step took, and updates `progress`, which checkpoints hold as JSON."""

    async def check_task(self, task: Task) -> None:
        """Runs before training, on the tasks that it will use. Raise `UserError` for one that is unsound."""

    async def check_answer(self, task: Task) -> None:
        """The same, if `verify` will be used. Raise `UserError` for a task that it could not grade."""
        if not any(map(self.defines, ("verify", "verify_group", "open"))):
            raise UserError(f"{type(self).__name__} has no verify(episode). Define it, or choose another reward.")

    def reference(self, task: Task) -> Solution | None:
        """What earns full reward, if that is known."""
        return None

    def demonstration(self, task: Task) -> str | None:
        """A whole reply to imitate: a label, a proof, a program or a worked solution.

        Never the bare final answer of a task that takes reasoning, which would teach a model to skip that.
        """
        return None

    async def run_reference(self, task: Task, state: Any) -> str:
        """For a solution that is no reply: acts on the episode's state, and returns the response."""
        raise NotImplementedError

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Environment, method)

    def time_limit(self, task: Task) -> float:
        return self.max_seconds

    def task_from_row(self, row: dict[str, Any]) -> Task:
        """The task that a row of a data file describes. `rlexp score` needs it."""
        raise UserError(f"{type(self).__name__} cannot read tasks from rows. Define its task_from_row(row).")


class Policy(Protocol):
    """One rollout's handle on the model. Every call is recorded."""

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: Sequence[Message] = (),
        role: str = POLICY,
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
        model: str | None = None,
    ) -> Message:
        """Messages, tools and the reply have the form of OpenAI's Chat Completions.

        A reply that reaches `max_tokens` is cut there, and the episode goes on. `model` names an entry of `models`
        to answer in the policy's place: such a call is never trained.
        """

    def pieces(self, text: str, tokens: int) -> Iterator[str]:
        """The text, cut into parts of so many of the model's tokens."""

    def charge(self, name: str, *, dollars: float = 0, seconds: float = 0) -> None:
        """Adds to the episode's ledger. Calls of other models are entered without this."""

    def credit(self, reward: float) -> None:
        """Adds to the reward of the latest call."""

    def observe(self, messages: list[Message]) -> None:
        """Says what the latest call was answered with, so that the log has it even if no call follows."""

    async def endpoint(self) -> "Endpoint":
        """This rollout's place on the gateway. It stops working when the agent returns."""

    @property
    def calls(self) -> Sequence[Call]: ...


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    # It ends in /v1. Anthropic's clients, which add their own, work with or without.
    base_url: str
    api_key: str
    # Any name works, but `role:NAME` sets a call's role.
    model: str = "policy"
    context: int | None = None


@dataclass(frozen=True, kw_only=True)
class Method:
    """What `rlexp list agents` and `rlexp show` say of a published method."""

    paper: str
    # What each does.
    roles: Mapping[str, str]
    # The default of `trainer.roles`.
    trained: Sequence[str]
    needs: Sequence[str] = ()
    benchmarks: Sequence[str] = ()


class Agent(Component):
    """The program that calls the policy to solve a task."""

    timeout: PositiveFloat = 3600
    """Seconds that an episode may take, waiting for the sampler included. Past that it is an error."""
    concurrency: PositiveInt | None = None
    """Episodes at once, in each process that runs them."""
    on_crash: Literal["auto", "grade", "error"] = "auto"
    """An exception after a model call is graded like a limit, or is an error with no reward. `auto` grades the
    kinds that a bad reply causes, such as ValueError and KeyError."""

    models: dict[str, str] = {}
    """Roles that an entry of `models` plays, as in {verifier: judge}. They are never trained."""

    method: ClassVar[Method | None] = None
    # Without one, `eval`, `rollout` and `datagen` load none.
    calls_model: ClassVar[bool] = True
    # Of `OFFERS`, those that it would ignore, and so score 0 without saying why.
    cannot_use: ClassVar[Collection[str]] = ()

    def misfit(self, offers: Collection[str]) -> str | None:
        """Why it cannot work in an episode that has these, and what to do."""
        if unused := [name for name in offers if name in self.cannot_use]:
            return f"This agent cannot use the environment's `{unused[0]}`. Use agent=default, or change env."
        return None

    @property
    def kits(self) -> Sequence[Kit]:
        return ()

    async def solve(self, task: Task, policy: Policy, state: Any) -> str | None:
        """Returns the response to grade. None stands for the model's last reply."""
        raise NotImplementedError(f"{type(self).__name__} must define solve(task, policy, state)")


class Reward(Component):
    """Scores an episode, a whole group, or first one and then the other."""

    timeout: PositiveFloat = 600
    """Seconds that one call may take. Past that the episode is an error, not a zero."""
    concurrency: PositiveInt = 16
    """Calls at once. Sync code runs in threads: set 1 if it is not thread-safe."""
    # Whether `score_group` also gets the episodes that `env.on_limit=zero` has already given 0.
    _sees_cut_off: bool = False

    @property
    def label(self) -> str:
        return type(self).__name__

    @property
    def grades_cut_off(self) -> bool:
        """What `env.on_limit=auto` means with this reward."""
        return False

    @property
    def can_be_negative(self) -> bool:
        """If not, a reply that was cut off gets 0 without a call."""
        return True

    async def check_task(self, task: Task) -> None:
        """Runs before training, on the tasks that it will use. Raise `UserError` for one that it cannot score."""

    def score(self, episode: Episode) -> Verdict | Awaitable[Verdict]:
        """May be async. A reward that only defines `score_group` can leave this out."""
        return 0.0

    def score_group(self, group: Group) -> Sequence[Verdict | None] | Awaitable[Sequence[Verdict | None]]:
        """The final score of each episode, or None. May be async. It gets only those that `score` graded."""
        return [episode.score for episode in group.episodes if episode.score]

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Reward, method)
