"""The source of supervised training: each demonstration becomes the episode that sampling it would have given."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlexp.core.errors import UserError, at
from rlexp.core.records import THINKING, Call, Group, Message, Score, Split, Task, content_text
from rlexp.envs.demonstrations import Demonstrations
from rlexp.models.chat import ChatFormat
from rlexp.rollout.adaptive import Stages
from rlexp.rollout.runner import Runs, new_group
from rlexp.rollout.source_spec import SourceSpec
from rlexp.rollout.tasks import Tasks


@dataclass(frozen=True, kw_only=True)
class DemonstrationSpec(SourceSpec):
    """The environment still supplies the held-out tasks."""

    # A file of them. By default, they are the environment's own rows or solutions.
    data: str | None

    @property
    def is_sampled(self) -> bool:
        return False

    def training_tasks(self, seed: int, held_out: list[Task], held_out_elsewhere: Sequence[Task]) -> Tasks:
        return Tasks(Demonstrations(self.env, self.data, held_out, held_out_elsewhere), seed)

    def training_runner(self, sampled: Runs, chat: ChatFormat) -> Runs:
        return Demonstrator(self.name, chat)

    def known_reply(self, task: Task) -> str:
        return "".join(map(content_text, task.answer))


@dataclass
class Demonstrator:
    name: str
    chat: ChatFormat

    async def run(self, task: Task, split: Split, draw: int, size: int, seed: int, stages: Stages = ()) -> Group:
        group = new_group(self.name, task, split, draw, 1)
        (episode,) = group.episodes
        whole = [*task.messages, *task.answer]
        replies = [n for n in range(len(task.messages), len(whole)) if whole[n]["role"] == "assistant"]
        with at(task.origin or task.label):
            calls = [self.call(whole[:n], whole[n], task.data["tools"]) for n in replies]
        longest = max(len(call.prompt_ids) + len(call.ids) for call in calls)
        if self.chat.context and longest > self.chat.context:
            episode.fail(f"its {longest} tokens do not fit the context of {self.chat.context}", "too_long")
        else:
            episode.calls = calls
            episode.response = calls[-1].text
            episode.score = Score(value=1.0, reason="a demonstration")
        return group

    def call(self, messages: list[Message], reply: Message, tools: list[Message]) -> Call:
        chat = self.chat
        prompt = chat.render(messages, tools)
        whole = chat.render([*messages, reply], tools, for_reply=False)
        if whole.startswith(prompt):
            written = whole[len(prompt) :]
        elif reply.get("tool_calls"):
            raise UserError("the chat template shows a tool call unlike a reply. Set model.tool_format=prompt.")
        else:  # the template shows a finished reply otherwise, as some do with thinking
            opened = next((opening for opening, _ in THINKING if prompt.rstrip().endswith(opening)), "")
            written = reply["content"].removeprefix(opened).lstrip("\n")
        ids = chat.encode(written)
        end = max((n for n, token in enumerate(ids) if token in chat.stop_ids), default=None)
        ids = [*ids, chat.tokenizer.eos_token_id] if end is None else ids[: end + 1]
        return Call(
            messages=messages,
            text=chat.decode(ids[:-1]),
            reply=reply,
            prompt_ids=chat.encode(prompt),
            ids=ids,
            logprobs=[0.0] * len(ids),
        )
