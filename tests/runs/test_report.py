import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
from browser import chromium, visit  # noqa: F401
from firefox import firefox
from helpers import RLEXP, write
from playwright.sync_api import expect

from rlexp.core import files
from rlexp.jobs.view import Viewer, find_run
from rlexp.runs import report
from rlexp.runs.report import logs, overview, write_report
from rlexp.runs.scores import Sample, results

# ruff: noqa: F811
RUN = Path("run")
HOSTILE = "</script><script>alert(1)</script><!--<script><img src=x onerror=alert(2)>&amp;\u2028"
expect.set_options(timeout=30_000)


def call(text, **more):
    return {"role": "policy", "continues": -1, "input": "", "text": text, "finish": "stop", "ids": [1, 2]} | more


def episode(step, task, reward, text="reply", split="train", **more):
    fate = "trained" if split == "train" else "evaluated"
    head = {"step": step, "env": "sums", "split": split, "task_id": f"t{task}", "group_id": f"sums-{split}-{task}"}
    head |= {"status": "ok", "fate": fate, "reward": reward, "reason": "", "correct": None, "parts": {}}
    body = {"prompt": [{"role": "user", "content": f"question {task}"}], "response": text, "tokens": 2}
    return head | body | {"calls": [call(text)]} | more


def steps(numbers, text="reply"):
    return [episode(step, step, reward, f"{text} {step}.{reward}") for step in numbers for reward in (0, 1)]


def append(name, records):
    with open(RUN / name, "a") as log:
        log.writelines(map(files.json_line, records))


def make_run(train=(), held_out=(), metrics=(), **summary):
    write(RUN / "config.yaml", "format: 1\nmodel: {name: org/model}\nenv: {type: sums}\n")
    (RUN / "episodes").mkdir()
    for name, records in {"episodes/train": train, "episodes/eval": held_out, "metrics": metrics}.items():
        if records:
            append(f"{name}.jsonl", records)
    fates = Counter(record["fate"] for record in (*train, *held_out))
    files.write_json(RUN / "summary.json", {"command": "train", "status": "done", "episodes": fates} | summary)


def written():
    write_report(RUN)
    return RUN / "report.html"


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text(), re.DOTALL)[1])


@contextmanager
def serving(run=RUN, port=0):
    with Viewer(run, port) as viewer:
        threading.Thread(target=viewer.serve_forever, args=[0.01]).start()
        try:
            yield viewer
        finally:
            viewer.shutdown()


@pytest.fixture(params=["file", "live"])
def either(request, visit):
    if request.param == "file":
        yield lambda: visit(written())
    else:
        with serving() as viewer:
            yield lambda: visit(viewer.url)


def test_whatever_a_run_wrote_stays_text(either):
    tool = json.dumps([{"name": HOSTILE, "arguments": {HOSTILE: HOSTILE}}])
    texts = dict.fromkeys(["env", "task_id", "group_id", "status", "fate", "reason", "extracted", "ending"], HOSTILE)
    texts |= {"prompt": [{"role": HOSTILE, "content": HOSTILE}], "parts": {HOSTILE: float("nan")}}
    texts["calls"] = [call(HOSTILE, role=HOSTILE, input=HOSTILE, tool_calls=tool)]
    metrics = [{"step": 1, f"reward/parts/{HOSTILE}": 1, "entropy": float("inf")}]
    make_run([episode(1, 1, 1, **texts)], metrics=metrics, status=HOSTILE, reason=HOSTILE, usage={HOSTILE: {}})
    write(RUN / "config.yaml", f"model: {{name: '{HOSTILE[:-1]}'}}")
    page = either()
    for place in (".sampled", ".prompt pre", ".reason", ".tool b", ".preview", "#status .tag", "#scores td >> nth=0"):
        assert page.locator(place).text_content() == HOSTILE
    page.fill("#search", "<img src=x")
    expect(page.locator(".sampled mark")).to_have_text("<img src=x")
    assert page.locator("img, script:not(#data)").count() == 1


def test_a_group_shows_its_turns_tools_reward_and_trained_text(either):
    tool = json.dumps([{"name": "python", "arguments": json.dumps({"code": "print(2)"})}])
    calls = [
        call("<think>hm</think>run", tool_calls=tool, trained=True),
        call("two", continues=0, input="tool: 2\n\nuser: go on", input_lengths="7,11", reward=0.5, finish="length"),
    ]
    best = episode(1, 1, 1.5, "two", calls=calls, parts={"format": 0.5}, reason="it matches", advantage=0.75)
    metrics = [{"step": 1, "reward/mean": 1, "tokens/mean": 2, "entropy": 3, "time/step": 4}]
    make_run([episode(1, 1, None, fate="error", reason="the box died", advantage=0.0), best], metrics=metrics)
    page = either()
    expect(page.locator(".episode .reward")).to_have_text(["1.5", "unscored"])
    expect(page.locator(".reason")).to_have_text(["it matches", "the box died"])
    expect(page.locator(".trained .sampled")).to_have_text(["<think>hm</think>run"])
    expect(page.locator(".episode .said")).to_have_text(["tool2", "usergo on"])
    expect(page.locator(".tool")).to_have_text("pythoncode: print(2)")
    expect(page.locator(".episode").first).to_contain_text(re.compile(r"advantage \+0.75.*format 0.5.*cut off\+0.5"))
    expect(page.get_by_text("advantage")).to_have_count(1)
    expect(page.locator("#curves svg")).to_have_count(4)
    left, right = (card.bounding_box() for card in page.locator(".episode").all())
    assert left["y"] == right["y"]


def test_filter_sort_search_and_before_and_after(either):
    train = [*steps([1, 2]), episode(3, 3, 0.25, 'say "ÉTÉ"', fate="stale"), episode(3, 3, 0.25, fate="stale")]
    rewards = {0: (0, 1), 2: (0, 1), 3: (1, 0)}
    make_run(train, [episode(s, t, r, f"at {s}", "eval") for s, both in rewards.items() for t, r in enumerate(both)])
    page = either()

    def lists(*tasks):
        expect(page.locator(".preview")).to_have_text([f"question {task}" for task in tasks])

    lists(3, 2, 1)
    page.select_option("#sort", "Highest reward")
    lists(2, 1, 3)
    page.keyboard.press("j")
    expect(page.locator(".prompt pre")).to_have_text("question 1")
    page.fill("#search", '"été"')
    lists(3)
    expect(page.locator(".unmatched .sampled")).to_have_text(["reply"])
    page.fill("#search", "finish")  # a key of every line, and in no text
    expect(page.locator("#detail")).to_have_text("Nothing matches.")
    page.fill("#search", "")
    page.fill("#steps", "2-")
    lists(2, 3)
    page.select_option("#outcome", "mixed")
    lists(2)
    page.click("#clear")
    page.click("#fates button[data-fate=stale]")
    lists(3)
    page.click("#clear")
    page.click("[data-mode=pairs]")
    lists(0, 1)
    expect(page.locator("#count")).to_have_text("2 tasks: 1 better, 1 worse")
    expect(page.locator(".sampled")).to_have_text(["at 0", "at 3"])
    page.locator(".steps").last.get_by_text("step 2").click()
    page.reload()
    expect(page.locator(".sampled")).to_have_text(["at 0", "at 2"])


def test_an_evaluation_shows_scores_with_errors_beside_them_in_light_and_dark(visit):
    scores = {"reward": {"mean": 0.5, "low": 0.25, "high": 0.75, "tasks": 4}}
    wrong = {"reward": {"mean": 0.4, "low": None, "high": None, "tasks": 5}}
    result = {"tasks": 5, "samples": 1, "errors": 1, "cut_off": 2, "scores": scores, "errors_as_wrong": wrong}
    found, usage = {"sums": result, "dead": result | {"scores": {}}}, {"requests": 1200, "cost": 0.5}
    make_run(held_out=[episode(0, 1, 1, split="eval")], command="eval", results=found, usage={"sampler": usage})
    page = visit(written())
    expect(page.locator("#scores tr:has(td)")).to_have_text(
        ["sums5 × 1120.500 [0.250, 0.750]", "↳ errors as wrong0.400", "dead5 × 112–", "↳ errors as wrong0.400",
         "sampler1,20000000.5000"]
    )  # fmt: skip
    expect(page.locator(".sampled")).to_have_text("reply")
    for scheme, is_light in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (int(red) > 128) == is_light


@pytest.mark.parametrize(("loss", "place"), [("sft", "curves"), ("ppo", "more-curves")])
def test_the_loss_is_a_main_curve_only_of_sft(loss, place):
    make_run(metrics=[{"step": 1, "loss": 2.5}])
    write(RUN / "config.yaml", f"trainer: {{loss: {loss}}}")
    assert [name for name, html in overview.parts(RUN).items() if 'aria-label="Loss"' in html] == [place]


def test_datagen_shows_its_rows_and_all_its_scores_fit(visit):
    tasks = [[Sample(reward=float(n < right), answer=str(n < right)) for n in range(16)] for right in (1, 5, 9)]
    found = results([*tasks, [Sample(reward=None)]], 16)
    make_run(command="datagen", results={"arithmetic": found})
    append("sft.jsonl", [{"completion": "a\nb"}] * 3)
    page = visit(written(), viewport={"width": 1300, "height": 900})
    expect(page.locator("#scores table").first).to_contain_text("sft.jsonl3preferences.jsonlnone")
    assert set(found["scores"]) < set(page.locator("#scores th").all_text_contents())
    assert page.locator("#scores .card").evaluate_all("cards => cards.every(c => c.scrollWidth <= c.clientWidth)")


def test_a_running_evaluation_shows_no_zeros_for_results(visit):
    nothing = {"sums": results([], 2), "later": results([], 2)}
    running = {"command": "eval", "status": "running", "results": nothing, "usage": {"sampler": {"requests": 0}}}
    make_run(held_out=[episode(0, 1, 1, split="eval")], **running)
    with serving() as viewer:
        page = visit(viewer.url)
        expect(page.locator("#scores")).to_have_text("Running. There are no scores yet.")
        expect(page.get_by_text("1 episode so far")).to_be_visible()
    files.write_json(RUN / "summary.json", running | {"results": nothing | {"sums": results([[Sample(reward=1)]], 2)}})
    scores = overview.parts(RUN)["scores"]
    assert "Still running" in scores and "1 × 2" in scores and "0 × 2" not in scores


def test_the_sample_is_stated_whole_spread_and_has_every_fate(visit, monkeypatch):
    monkeypatch.setattr(report, "MOST_BYTES", 120_000)
    train = steps(range(1, 1001))
    train[776]["fate"] = "non_finite"
    make_run(train, [episode(step, task, 1, split="eval") for step in (0, 500, 1000) for task in range(300)])
    append("episodes/rolled_back-0.jsonl", [episode(7, 7, 0, fate="rolled_back")])
    heads = {log: [logs.Head(*head) for head in found] for log, found in data_of(written())["heads"].items()}
    sizes, held = Counter(head.step for head in heads["train"]), sum(map(len, heads.values()))
    assert set(sizes.values()) == {2}
    assert {1, 1000} < set(sizes) and {step // 100 for step in sizes} == set(range(11))
    assert set(Counter(head.task_id for head in heads["eval"] if head.step != 500).values()) == {2}
    assert {head.fate for log in heads.values() for head in log} == {
        "trained",
        "non_finite",
        "evaluated",
        "rolled_back",
    }
    assert 110_000 < (RUN / "report.html").stat().st_size <= 120_000
    expect(visit(RUN / "report.html").locator("#coverage")).to_contain_text(f"A sample of {held} of 2,901 episodes")


def test_huge_episodes_are_cut_visibly_and_the_page_stays_under_10_mb(visit):
    text = "start" + "<😀" * 60_000 + "end"
    turns = [call("<" * 50, continues=number - 1) for number in range(3000)]
    train = [episode(step, step, 1, text) for step in range(40)] + [episode(40, 0, 1, "", calls=turns)]
    make_run(train, metrics=[{"step": step, "reward/mean": step % 7} for step in range(5000)])
    assert written().stat().st_size < 10_000_000
    page = visit(RUN / "report.html")
    expect(page.locator(".cut")).to_have_text("⟦2,500 turns cut⟧")
    page.keyboard.press("j")
    expect(page.locator(".sampled")).to_have_text(re.compile(r"^start.*⟦100,008 characters cut⟧.*end$"))
    expect(page.locator("#coverage")).to_have_text("All 41 episodes.")


def test_a_run_that_wrote_nothing_has_a_report(visit):
    RUN.mkdir()
    expect(visit(written()).locator("#detail")).to_have_text("There are no episodes to show.")


def test_a_log_is_read_from_its_end_and_each_whole_line_once(monkeypatch):
    monkeypatch.setattr(logs, "CHUNK", 700)
    make_run([*steps(range(1, 10)), *steps([10], "long" * 50_000), episode(11, 0, 1, parts={"a": 1, "prompt": 1})])
    file, torn = RUN / "episodes/train.jsonl", "".join(map(files.json_line, steps(range(12, 16))))
    with open(file, "a", buffering=1) as log:
        print("\0\0 damaged", torn[:50], sep="\n", end="", file=log, flush=True)
        found = [logs.advance(file, None, seconds=0)]
        assert {head.step for head in found[0].heads} == {10, 11}
        log.write(torn[50:])
    while found[-1].left:
        found.append(logs.advance(file, found[-1].cursor, seconds=0))
    assert Counter(head.step for part in found for head in part.heads) == dict.fromkeys(range(1, 16), 2) | {11: 1}
    assert not any(part.reset for part in found)
    os.truncate(file, 0)
    append("episodes/train.jsonl", steps([1], "longer" * 90_000))
    assert logs.advance(file, found[-1].cursor).reset


def test_view_follows_a_run_through_a_resume_and_keeps_the_readers_place(visit):
    make_run(steps(range(1, 41)), status="running")
    file = RUN / "episodes/train.jsonl"
    length = file.stat().st_size
    with serving() as viewer:
        page = visit(viewer.url)
        page.get_by_text("question 35").click()
        expect(page.locator(".prompt pre")).to_have_text("question 35")
        page.evaluate("document.getElementById('list').scrollTop = 100; document.querySelector('.episode').id = 'same'")
        append("episodes/train.jsonl", steps(range(41, 44), "undone"))
        append("metrics.jsonl", [{"step": 43, "entropy": 1}])
        expect(page.locator("#count")).to_have_text("43 groups")
        expect(page.locator("#curves")).to_contain_text("Entropy")
        assert page.evaluate("[list.scrollTop, document.querySelector('.episode').id]") == [100 + 3 * 54, "same"]
        page.fill("#search", "done 4")
        expect(page.locator("#count")).to_have_text("3 of 43 groups")
        os.truncate(file, length)
        append("episodes/train.jsonl", steps(range(41, 46), "redone"))
        for path in RUN.rglob("*"):
            os.utime(path, (1, 1))
        expect(page.locator("#count")).to_have_text("5 of 45 groups")
        expect(page.locator(".sampled")).to_have_text(["redone 43.1", "redone 43.0"])
        expect(page.locator("#status")).to_contain_text("may have been killed")
    expect(page.locator("#lost")).to_be_visible()


def ask(port, path="/", body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    with connection.getresponse() as reply:
        return reply.status, reply.read().decode()


def test_view_answers_only_its_own_page_and_only_about_episodes():
    make_run(steps([1]))
    append("other.jsonl", steps([1]))
    with serving() as viewer:
        host, port = viewer.server_address
        question = {"log": "train", "offsets": [0]}
        assert (host, ask(port, Host="localhost:9000")[0]) == ("127.0.0.1", 200)
        assert "reply 1.0" in ask(port, "/read", question, Origin=viewer.url[:-1])[1]
        assert ask(port, Host=f"localhost.example:{port}")[0] == 403
        for origin in ("http://site.example", "null", "http://127.0.0.1:1"):
            assert ask(port, "/read", question, Origin=origin)[0] == 403
        assert ask(port, "/config.yaml")[0] == ask(port, "/shutdown", {"a": 1})[0] == 404
        assert ask(port, "/read", question | {"log": "../other"}) == (200, "{}")
        assert ask(port, "/read", question | {"offsets": [-1]})[0] == 400


def test_view_finds_the_newest_run_and_explains_mistakes(rlexp):
    assert "no run in outputs/" in rlexp("view").err
    for age, name in enumerate(["b", "sweep/0", "a"]):
        os.utime(write(f"outputs/{name}/summary.json", "{}"), (100 - age, 100 - age))
    assert find_run(None) == Path("outputs/b")
    write("outputs/sweep/sweep.json", "{}")
    make_run()
    with serving() as taken:
        mistakes = {
            "outputs/sweep": "rlexp compare outputs/sweep",
            "nowhere": "does not exist",
            "run run": "Name one run",
            "run prot=1": "Did you mean port",
            "run port=70000": "port",
            f"run port={taken.server_address[1]}": "Cannot listen",
        }
        for words, message in mistakes.items():
            done = rlexp("view", *words.split())
            assert (done.status, message in done.err) == (2, True), done.err


def test_the_command_serves_until_ctrl_c():
    make_run(steps([1]))
    with subprocess.Popen([*RLEXP, "view", "run", "open=false"], stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"127.0.0.1:(\d+)", process.stdout.readline())[1])
            assert "<title>run</title>" in ask(port)[1]
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_the_header_has_the_settings_and_warnings_and_no_green_for_a_run_without_signal(either):
    chosen = ["trainer.lr=0.002", "seed=7"]
    make_run([episode(1, 1, 0, fate="no_signal")], steps=1, name="lr=0.002 seed=7", sweep="s", chosen=chosen)
    trainer = "{type: grpo, advantage: rloo, loss: ppo, lr: 0.002, steps: 9}"
    write(
        RUN / "config.yaml", (RUN / "config.yaml").read_text() + f"seed: 7\nreward: {{type: judge}}\ntrainer: {trainer}"
    )
    write(RUN / "logs/warnings.log", "2026-01-01T00:00:00 Most replies\nwere cut off.\n")
    page = either()
    facts = ["model org/model", "env sums", "reward judge", "trainer rloo", "rate 0.002", "step 1 of 9", "seed 7"]
    expect(page.locator("#facts > span")).to_have_text(facts)
    expect(page.locator("#name")).to_contain_text("run: lr=0.002 seed=7")
    expect(page.locator("#status .tag")).to_have_class("tag warn")
    expect(page.locator("#chosen code")).to_have_text(chosen)
    expect(page.locator("#config")).to_be_hidden()
    page.get_by_text("1 warning").click()
    expect(page.locator("#warnings li")).to_have_text("Most replies were cut off.", use_inner_text=True)


def test_curves_have_the_zero_counts_and_the_first_evaluation(visit):
    held_out = [episode(0, task, 0, split="eval", status=status) for task, status in enumerate(["ok", "truncated"])]
    last = {"step": 2, "episodes/no_signal": 8, "eval/truncated": 0, "eval/tokens": 1}
    make_run(held_out=held_out, metrics=[{"step": 1, "episodes/trained": 8}, last])
    page = visit(written())

    def points(title):
        return [text.split("\n")[-1] for text in page.locator(f"[aria-label='{title}'] circle").all_text_contents()]

    assert sorted(points("Episodes by fate")) == ["step 1: 0", "step 1: 8", "step 2: 0", "step 2: 8"]
    assert points("Share cut off") == ["step 0: 0.5", "step 2: 0"]
    assert points("Tokens an episode") == ["step 0: 2", "step 2: 1"]


def test_rolled_back_groups_are_apart_and_not_tinted(either):
    make_run(steps([1]))
    append("episodes/rolled_back-0.jsonl", [episode(2, 2, 1, fate="rolled_back", calls=[call("gone", trained=True)])])
    page = either()
    expect(page.locator(".preview")).to_have_text(["question 1"])
    page.click("[data-mode=undone]")
    expect(page.locator(".sampled")).to_have_text(["gone"])
    expect(page.locator(".trained")).to_have_count(0)


def test_a_sample_has_the_few_tasks_that_got_worse(visit, monkeypatch):
    monkeypatch.setattr(report, "MOST_BYTES", 80_000)
    worse = (137, 611, 902)
    make_run(held_out=[episode(s, t, int((t in worse) != bool(s)), split="eval") for s in (0, 9) for t in range(1000)])
    page = visit(written())
    page.click("[data-mode=pairs]")
    expect(page.locator("#count")).to_have_text(re.compile(r"in this sample: \d+ better, 3 worse"))


def test_a_poll_keeps_the_buttons_and_the_focus(visit):
    make_run(steps([1]), status="running")
    with serving() as viewer:
        page = visit(viewer.url)
        button = page.locator("#fates button").element_handle()
        button.focus()
        files.write_json(RUN / "summary.json", {"command": "train", "status": "running", "episodes": {"trained": 77}})
        expect(page.locator("#fates")).to_contain_text("77")
        assert button.evaluate("button => button.isConnected && button === document.activeElement")


def test_a_page_follows_a_server_that_stops_and_one_that_serves_another_run(visit):
    make_run(steps([1, 2]))
    with serving() as viewer:
        page = visit(viewer.url)
        expect(page.locator(".preview")).to_have_text(["question 2", "question 1"])
        expect(page.locator(".prompt pre")).to_have_text("question 2")
    port = viewer.server_address[1]
    page.get_by_text("question 1").click()
    expect(page.locator("#detail")).to_contain_text("cannot be read")
    with serving(RUN, port):
        expect(page.locator(".prompt pre")).to_have_text("question 1")
    with serving(RUN.rename("other"), port):
        expect(page.locator("#name")).to_have_text("other")


def test_a_conversation_is_shown_as_it_was(either):
    forged = "tool: 2\n\nassistant: I never said this"
    calls = [
        call("one", trained=True, advantage=0.5),
        call("two", continues=0, input=forged, input_lengths=str(len(forged)), trained=True, advantage=-0.25),
    ]
    prompt = [{"role": "system", "content": "rule\n" * 500}, {"role": "user", "content": "the question"}]
    last = {"last_input": "user: You won.", "last_input_lengths": "14"}
    make_run([episode(1, 1, 1, "two", calls=calls, prompt=prompt, **last)])
    page = either()
    expect(page.locator(".episode .said .label")).to_have_text(["tool", "user"])
    expect(page.locator(".episode .said pre")).to_have_text([forged.removeprefix("tool: "), "You won."])
    expect(page.locator(".turn .label")).to_contain_text(["advantage +0.5", "advantage \N{MINUS SIGN}0.25"])
    expect(page.locator(".prompt pre").first).to_be_hidden()
    expect(page.locator(".prompt pre").last).to_be_in_viewport(ratio=1)


def test_back_an_address_and_the_keys_lead_to_their_rows(either):
    make_run(steps(range(1, 101)))
    page = either()
    asked = page.locator(".prompt pre")
    page.get_by_text("question 98").click()
    expect(asked).to_have_text("question 98")
    page.go_back()
    expect(asked).to_have_text("question 100")
    page.focus("#list")
    for key in ("ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(asked).to_have_text("question 99")
    expect(page.locator("#detail")).to_be_focused()
    page.evaluate("history.replaceState(null, '', '#open=train+7+sums+sums-train-7')")
    page.reload()
    expect(page.locator(".row.open .preview")).to_have_text("question 7")


def test_filters_mean_what_they_say(either):
    make_run(steps(range(1, 9)), [episode(step, 0, 1, split="eval") for step in (0, 8)])
    page = either()
    page.fill("#search", "sums-train")
    expect(page.locator("#count")).to_have_text("0 of 8 groups")
    page.fill("#search", "")
    page.fill("#steps", "1 to 5")
    expect(page.locator("#count")).to_have_text("5 of 8 groups")
    page.fill("#steps", "early")
    expect(page.locator("#detail")).to_contain_text("Write the steps as")
    page.select_option("#fate", "trained")
    page.click("[data-mode=pairs]")
    expect(page.locator(".preview")).to_have_text(["question 0"])


CONTRAST = """text => {
    const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => ((part / 255 + 0.055) / 1.055) ** 2.4)
        .reduce((sum, part, n) => sum + part * [0.2126, 0.7152, 0.0722][n], 0.05);
    let behind;
    for (let node = text; node; node = node.parentElement) {
        const style = getComputedStyle(node);
        if (style.opacity < 1) return 0;
        if (style.backgroundColor.startsWith("rgb(")) behind ??= style.backgroundColor;
    }
    const ratio = light(getComputedStyle(text).color) / light(behind);
    return Math.max(ratio, 1 / ratio);
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_dimmed_rollout_can_be_read(visit, scheme):
    make_run(steps([1]))
    page = visit(written(), color_scheme=scheme)
    page.select_option("#outcome", "right")
    assert page.locator(".unmatched .sampled").evaluate(CONTRAST) >= 4.5


def test_view_waits_for_a_run_that_is_loading_its_model(visit):
    write("rlexp", "import sys; sys.stdin.read()")  # by its name and arguments, a run
    view = [*RLEXP, "view", "open=false"]
    with (
        subprocess.Popen([sys.executable, "-P", "./rlexp", "seed=0"], stdin=subprocess.PIPE) as starting,
        subprocess.Popen(view, stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            assert "Waiting" in process.stdout.readline()
            make_run(steps([1]))
            os.renames(RUN, "outputs/run")
            starting.stdin.close()
            page = visit(re.search(r"http://\S+/", process.stdout.readline())[0])
            expect(page.locator(".prompt pre")).to_have_text("question 1")
        finally:
            process.kill()


@pytest.mark.outside
def test_the_main_paths_in_firefox():
    held_out = [episode(step, 0, step // 3, f"at {step}", "eval") for step in (0, 3)]
    make_run(steps([1, 2, 3]), held_out, [{"step": 1, "entropy": 3}], status="running")
    with firefox(Path("profile")) as browser, serving() as viewer:
        for url in (written().resolve().as_uri(), viewer.url):
            browser.open(url)
            browser.shows(".preview", "question 3", "question 2", "question 1")
            assert browser.evaluate("document.querySelector('#curves svg').getBoundingClientRect().height") > 100
            browser.click(".row:nth-child(2)")
            browser.shows(".sampled", "reply 2.1", "reply 2.0")
            browser.type("j")
            browser.shows(".prompt pre", "question 1")
            browser.type("/reply 3")
            browser.shows(".preview", "question 3")
            browser.click("[data-mode=pairs]")
            browser.shows(".sampled", "at 0", "at 3")
            browser.evaluate("history.back()")
            browser.shows(".sampled", "reply 3.1", "reply 3.0")
        append("episodes/train.jsonl", steps([30]))
        browser.shows(".preview", "question 30", "question 3")
