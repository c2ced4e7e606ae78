import asyncio
import random
import re
import socket
import string
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
from helpers import lines, make_model, play
from rlexp_textarena import TextArena, host, link, match
from rlexp_textarena.solvers import nim

import rlexp
from rlexp.core.chat_models import Reply
from rlexp.training import rows


@pytest.fixture(scope="module", autouse=True)
def _one_process():
    """To save the time that each would take to start."""
    process = link._new_process()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link, "_new_process", lambda: process)
        patch.setattr(link.Link, "close", lambda _: None)
        yield
    process.kill()


class Player:
    """A policy, whose reply is `write(messages)`."""

    def __init__(self, write):
        self.write, self.calls = write, []

    async def chat(self, messages, role):
        self.calls.append(rlexp.Call(role=role, messages=messages, text=self.write(messages)))
        return {"role": "assistant", "content": self.calls[-1].text}


class Opponent(Player):
    async def chat(self, messages, seed):
        return Reply(message=await super().chat(messages, "opponent"))


async def played(env, task, write):
    async with env.open(task) as state:
        policy = Player(write)
        await state.solve(policy)
        episode = rlexp.Episode(task=task, state=state, calls=policy.calls)
        episode.score = env.verify(episode)
        return episode


def episodes(write, split="train", count=1, against=None, **options):
    async def run():
        env = TextArena(deals=30, **options)
        await env.setup(rlexp.Resources(env=env, sandbox=None, models={"opponent": Opponent(against)}))
        return [await played(env, task, write) for task in env.tasks(split)[:count]]

    return asyncio.run(run())


def in_turn(*replies):
    replies = iter(replies)
    return lambda _: next(replies)


def one_episode(tiny, write, *overrides, **options):
    config = [f"model.name={tiny}", "env=textarena", "env.deals=10", "env.game=TicTacToe-v0", *overrides]
    return play(config, write, **options)[0].episodes[0]


def test_it_is_sound():
    rlexp.assert_sound("env=textarena", "check.tasks=8")


def test_no_held_out_position_is_trained_on():
    train, held_out = ({task.prompt for task in TextArena().tasks(split)} for split in ("train", "eval"))
    assert len(train | held_out) == 3 * 4 * 5
    assert held_out
    assert not train & held_out


def test_best_play_wins_nim_for_the_seat_that_theory_names():
    winners = set()
    for episode in episodes(nim, count=30):
        a, b, c = map(int, re.findall(r"pile \d: (\d)", episode.task.prompt))
        first = 1 if a ^ b ^ c else -1
        assert (episode.score.value, episode.score.roles) == (1, {"player0": first, "player1": -first})
        winners.add(first)
    assert winners == {1, -1}


def test_a_seat_sees_its_own_replies_and_what_the_game_tells_it():
    write = in_turn("<think>[8]</think>[0] secret", "[3]", "[1]", "[4]", "[2]")
    (episode,) = episodes(write, game="TicTacToe-v0")
    assert [call.role for call in episode.calls] == ["player0", "player1"] * 2 + ["player0"]
    assert episode.score.roles == {"player0": 1, "player1": -1}
    assert "secret" in str(episode.calls[4].messages)
    assert "secret" not in str(episode.calls[3].messages)
    assert "(O) in cell 0" in episode.calls[1].messages[0]["content"]


def test_talk_reaches_the_other_seat_without_its_thinking():
    (episode,) = episodes(lambda _: "<think>secret</think>hello", game="TruthAndDeception-v0")
    heard = episode.calls[1].messages[0]["content"]
    assert "hello" in heard
    assert "secret" not in heard


@pytest.mark.parametrize(
    "bad", [["[0]", "[0]"], ["", "\ud800\0\n"], [f"[{'9' * 100_000}]"]], ids=["taken", "none", "huge"]
)
def test_the_seat_that_breaks_the_rules_loses(bad):
    (episode,) = episodes(in_turn("[0]", *bad), game="TicTacToe-v0")
    assert (episode.score.value, episode.score.roles) == (0, {"player0": 1, "player1": -1})


@pytest.mark.parametrize("game", sorted(host.MOVES.keys() - {"MarketEntryGame"}))
def test_the_echoed_prompt_is_no_move(game):
    (episode,) = episodes(lambda messages: messages[0]["content"], game=f"{game}-v0")
    assert episode.score.value == 0


def test_talk_may_name_both_moves_but_a_decision_may_not():
    write = in_turn(*["{I [E], you [S]}"] * 12, "[E] or [S]", *["[S]"] * 100)
    (episode,) = episodes(write, game="MarketEntryGame-v0")
    assert "Player 0: I [E], you [S]" in episode.calls[4].messages[-1]["content"]
    assert "invalid move" in episode.calls[13].messages[-1]["content"]
    assert set(episode.score.roles.values()) == {0}  # all stayed out, and tied


@pytest.mark.parametrize(("reply", "first"), [("[rock], yes, [R]", 1), ("[rock] or [paper]", -1)])
def test_a_move_may_be_repeated_but_not_hedged(reply, first):
    def write(messages):
        return reply if "You are Player 0" in messages[0]["content"] else "[scissors]"

    (episode,) = episodes(write, game="IteratedRockPaperScissors-v0")
    assert episode.score.roles == {"player0": first, "player1": -first}


@pytest.mark.parametrize("game", sorted({*match.ANY_TEXT} - {*host.WORD_GAMES}))
def test_an_empty_reply_forfeits(game):
    (episode,) = episodes(lambda _: "<think>hm</think> ", game=f"{game}-v0")
    assert episode.score.roles[episode.calls[0].role] == -1 and "empty" in episode.score.reason


@pytest.mark.parametrize("game", sorted({*match.EASILY_FINISHED, "Snake", "Surround"} - {*host.WORD_GAMES}))
def test_one_reply_for_every_turn_earns_nothing(game):
    (episode,) = episodes(lambda _: "[7]", game=f"{game}-v0")
    assert episode.score.value <= 0


def test_a_reply_that_hangs_the_game_loses():
    (episode,) = episodes(lambda _: "[Offer: " * 200_000, game="SimpleNegotiation-v0", move_seconds=0.01)
    assert "TooSlow" in episode.score.reason
    assert episode.score.roles == {"player0": -1, "player1": 1}


def test_the_seat_that_is_cut_off_loses(tiny):
    episode = one_episode(tiny, in_turn("[0]", "[1] and so on"), "sampler.max_tokens=8")
    assert (episode.status, episode.score.roles) == ("truncated", {"player0": 1, "player1": -1})


def test_the_seat_that_fills_its_context_loses(tiny):
    episode = one_episode(tiny, in_turn("[0]", "[1]" + "." * 1400, "[2]"), context=2000)
    assert len(episode.calls) == 3
    assert (episode.status, episode.score.roles) == ("truncated", {"player0": 1, "player1": -1})


def test_running_out_of_turns_is_a_draw(tiny):
    episode = one_episode(tiny, in_turn("[0]", "[1]"), "env.max_turns=2")
    assert (episode.score.value, episode.score.roles) == (0, {"player0": 0, "player1": 0})


def test_another_agent_is_refused(rlexp, tiny):
    done = rlexp(f"model.name={tiny}", "env=textarena", "agent=single_turn", "dry_run=true")
    assert done.status == 2 and "cannot use the environment's `solve`" in done.err


def test_alone_the_reference_wins(tiny):
    config = [f"model.name={tiny}", "env=textarena", "env.game=GuessTheNumber-v0", "env.deals=30", "agent=oracle"]
    assert [group.rewards for group in play(config, str, tasks=12)] == [[1]] * 12


def test_alone_giving_up_is_worse_than_playing_on():
    """The library pays a guess of 10 at least 0.47 for being near, and Countdown's reward is then a text."""
    values = [episode.score.value for episode in episodes(lambda _: "[10]", count=8, game="GuessTheNumber-v0")]
    assert all(-0.53 < value < 0 or value == 1 for value in values)
    assert len(set(values)) > 2
    assert episodes(lambda _: "?", game="Countdown-v0")[0].score.value == -1


def test_games_at_once_draw_what_each_would_alone():
    env, before = TextArena(game="KuhnPoker-v0-long", deals=10), random.getstate()
    tasks = env.tasks("train")[:3]

    async def told(task):
        return [call.messages for call in (await played(env, task, lambda _: "[check]")).calls]

    async def together():
        return await asyncio.gather(*map(told, tasks))

    alone = [asyncio.run(told(task)) for task in tasks]
    assert asyncio.run(together()) == alone
    assert alone[0] != alone[1]
    assert random.getstate() == before


def test_only_evaluation_meets_the_opponent():
    options = {"against": nim, "opponent": "eval", "count": 30}
    assert all(episode.score.roles for episode in episodes(nim, **options))
    seats = set()
    for episode in episodes(nim, "eval", **options):
        a, b, c = map(int, re.findall(r"pile \d: (\d)", episode.task.prompt))
        (role,) = {call.role for call in episode.calls}
        assert episode.score.value == (1 if bool(a ^ b ^ c) == (role == "player0") else -1)
        seats.add(role)
    assert seats == {"player0", "player1"}


def test_a_win_with_no_move_is_not_counted():
    with pytest.raises(rlexp.Fault, match="before the policy had a move"):
        episodes(nim, count=30, against=lambda _: "?", opponent="always")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"game": "Nimm-v0"}, "nearest are Nim-v0"),
        ({"game": "Debate-v0-long"}, "hosted model"),
        ({"players": 3}, "has to be 2"),
        ({"game": "PublicGoodsGame-v0", "players": 1}, "A lone player always wins"),
        ({"options": {"colour": 1}}, "colour"),
        ({"game": "GuessTheNumber-v0", "opponent": "eval"}, "one player"),
    ],
)
def test_a_mistake_is_explained(options, words):
    with pytest.raises(rlexp.UserError, match=words):
        episodes(nim, **options)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the game runs")
def test_a_game_that_needs_a_newer_python_says_so():
    with pytest.raises(rlexp.UserError, match=r"needs Python 3\.12"):
        episodes(nim, game="Checkers-v0")


def test_the_process_of_the_games_cannot_connect():
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import host, socket; host.seal(); socket.socket().connect({server.getsockname()})"
        ran = subprocess.run([sys.executable, "-c", code], cwd=Path(host.__file__).parent, capture_output=True)
    assert b"it tried to use the network" in ran.stderr


def test_a_process_that_dies_is_a_fault():
    dead = link.Link()
    dead._process = rlexp.WorkerProcess("sys:exit")
    with pytest.raises(rlexp.Fault, match="died"):
        dead.move(0, "[0 1]", 1)


@pytest.mark.slow
def test_self_play_trains_each_seat_on_its_own_reward(rlexp, tmp_path, monkeypatch):
    """A random model can play a game of talk, in which either seat may be the first to be cut off."""
    seen, advantages = [], rows._advantages
    monkeypatch.setattr(rows, "_advantages", lambda *given: seen.append(advantages(*given)) or seen[-1])
    model = make_model(tmp_path / "model", max_position_embeddings=4096)
    game = ["env=textarena", "env.game=TruthAndDeception-v0", "env.deals=10", f"model.name={model}", "output_dir=run"]
    sampler = ["sampler.max_tokens=8", f"sampler.stop=[{','.join(map(repr, string.ascii_lowercase))}]"]
    trainer = ["trainer.steps=3", "trainer.group_size=8", "trainer.tasks_per_step=1", "trainer.advantage_scale=none"]
    result = rlexp(*game, *sampler, *trainer, "eval.tasks=1")
    assert result.status == 0, result.err
    moved = set()
    for step in seen:
        first, second = step[:8], step[8:16]
        assert [one.reward for one, _ in first] == [-one.reward for one, _ in second]
        for role, seat in {"player0": first, "player1": second}.items():
            mean = fmean(one.episode.score.roles[role] for one, _ in seat)
            for one, values in seat:
                assert values == pytest.approx([one.episode.score.roles[role] - mean] * len(one.calls))
                moved |= {(call.role, value > 0) for call, value in zip(one.calls, values, strict=True) if value}
    assert len(moved) == 4
    assert sum(line.get("grad_norm", 0) > 0 for line in lines("run/metrics.jsonl")) == 3
