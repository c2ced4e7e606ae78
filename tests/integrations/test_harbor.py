"""env=harbor, agent=bash and agent=oracle, in real bubblewrap boxes."""

import asyncio
import io
import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from harbor_tasks import HELLO, make_task
from helpers import lines, play, tool_call, write

from rlexp.core.components import Resources
from rlexp.core.errors import Crashed, Fault, UserError
from rlexp.core.records import Episode, trajectories
from rlexp.core.sandbox import Kit, Sandbox
from rlexp.integrations.harbor import fetching
from rlexp.integrations.harbor.env import Harbor
from rlexp.integrations.harbor.folder import Folder
from rlexp.integrations.harbor.spec import make_spec
from rlexp.plan.overrides import load_settings
from rlexp.sandboxes.box import GuestBox
from rlexp.sandboxes.bubblewrap import Bubblewrap

pytestmark = pytest.mark.outside

DOCKERFILE = "environment/Dockerfile"
TESTS = "tests/test.sh"
SOLVE = "echo hello > /app/hello.txt"
TXT, JSON = "/logs/verifier/reward.txt", "/logs/verifier/reward.json"
PREBUILT = '[environment]\ndocker_image = "someone/task:1"\n'


@pytest.fixture(autouse=True)
def _own_snapshots(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def attempt(tiny, bubblewrap):
    """An episode in which the model gives these replies, and then says that it is done."""

    def episode(*replies, files=None, options=(), agent="bash"):
        folder, waiting = make_task(Path("task").absolute(), files), list(replies)
        common = [f"model.name={tiny}", "env=harbor", f"env.path={folder}", "env.image=host", "sandbox.warm=0"]
        [group] = play([*common, f"agent={agent}", *options], lambda _: waiting.pop(0) if waiting else "Done.")
        return group.episodes[0]

    return episode


def block(command):
    return f"```bash\n{command}\n```"


def seen(episode):
    return [message["content"] for message in episode.calls[-1].messages if message["role"] in ("user", "tool")][1:]


def value(episode):
    assert episode.score, episode.error
    return episode.score.value


def in_a_box(files, script, kits=(), **options):
    """The script's output, and then the score."""

    async def run():
        env, sandbox = Harbor(path=str(make_task("task", files)), image="host", **options), Bubblewrap(warm=0)
        await env.setup(Resources(env=env, sandbox=sandbox, kits=kits))
        [task] = env.tasks("train")
        async with env.open(task) as state:
            return await state.tools[0](script), await env.verify(Episode(task=task, state=state))

    return asyncio.run(run())


def spec_of(files, image=None, inherited=None):
    return make_spec(Folder.read(make_task("task", files)), image, "", inherited or {})[0]


def ids(split, **options):
    return sorted(task.id for task in Harbor(**options).tasks(split))


# Folders


def test_tasks_are_found_at_any_depth_and_held_out_by_their_own_names():
    names = ["a", "deep/er/b", *(f"more/{n}" for n in range(8))]
    for name in (*names, "a/environment/inner", ".git/hidden"):
        make_task(f"tasks/{name}")
    Path("tasks/more/loop").symlink_to(Path("tasks").absolute())
    train, held = ids("train", path="tasks", holdout=0.3), ids("eval", path="tasks", holdout=0.3)
    assert (len(held), sorted(train + held)) == (3, names)
    Path("tasks").rename("moved")
    assert ids("eval", path="moved", holdout=0.3) == held
    assert ids("train", path="moved", holdout=0, exclude=["more/*"]) == names[:2]
    assert (ids("train", path="moved/a"), ids("eval", path="moved/a")) == (["a"], [])
    assert ids("eval", path="moved/more", eval_path="moved/deep") == ["er/b"]
    assert [task.id for task in Harbor(path="moved").all_tasks()] == names
    assert [task.id for task in Harbor(eval_path="moved/deep").all_tasks()] == ["er/b"]


def test_an_agent_gets_the_instruction_and_no_way_to_the_folder():
    make_task("task", {"instruction.md": "<!-- canary GUID 1 -->\n# CANARY\n\n# Title\n# a canary sings\n"})
    [task] = Harbor(path="task").tasks("train")
    assert task.prompt == "# Title\n# a canary sings"
    assert str(Path.cwd()) in repr(task) and str(Path.cwd()) not in repr(task.without_answer())


@pytest.mark.parametrize(
    "sizes",
    ['memory = "1.5G"\nstorage = "512M"', "memory_mb = 1536\nstorage_mb = 512", 'memory="1536mb"\nstorage=".5G"'],
)
def test_limits_come_from_either_spelling(sizes):
    toml = f"[agent]\ntimeout_sec = 7200\n[environment]\nbuild_timeout_sec = 9\ncpus = 2\n{sizes}"
    spec = spec_of({"task.toml": toml})
    assert (spec.memory_mb, spec.disk_mb, spec.setup_seconds) == (1536, 512, 9)
    [task] = Harbor(path="task").tasks("train")
    assert (Harbor().time_limit(task), Harbor(max_seconds=5).time_limit(task)) == (7200, 5)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"task.toml": "[agent\n"}, "not valid TOML.*line 1"),
        ({"task.toml": None}, "task.toml cannot be read"),
        ({"task.toml": '[environment]\nmemory = "lots"'}, "not a size"),
        ({"task.toml": '[environment]\nmemory = "1G"\nmemory_mb = 5'}, "disagree"),
        ({"task.toml": "[verifier]\ntimeout_sec = 0"}, "verifier.timeout_sec"),
        ({"task.toml": '[[steps]]\nname = "a"'}, "several steps"),
        ({"task.toml": '[verifier]\nenvironment_mode = "separate"\ncollect = [{command = "a"}]'}, "hooks"),
        ({"task.toml": '[agent]\nuser = "guest"'}, "user of its own"),
        ({"task.toml": '[verifier.env]\nKEY = "${HOME}"'}, r"env.pass_env=\[HOME\]"),
        ({TESTS: None}, "has no tests/test.sh"),
        ({"instruction.md": " \n"}, "is empty"),
        ({DOCKERFILE: None}, "has no environment/Dockerfile"),
        ({"environment/docker-compose.yaml": "services: {}"}, "compose file.*docker_image"),
        ({DOCKERFILE: "FROM a AS b\n\nFROM c"}, "line 3: a multi-stage.*docker_image"),
        ({DOCKERFILE: "FROM a\nCOPY --from=b /c /d"}, "line 2: COPY --from.*docker_image"),
        ({DOCKERFILE: "FROM a\nRUN --mount=type=secret,id=a true"}, "RUN --mount"),
        ({DOCKERFILE: "FROM a\nADD https://example.invalid/a /a"}, "Fetch it with RUN"),
        ({DOCKERFILE: "FROM a\nCOPY ../solution /app"}, "not in environment/"),
        ({DOCKERFILE: "FROM a\nUSER guest"}, "one user"),
        ({DOCKERFILE: 'FROM a\nENTRYPOINT ["/serve"]'}, "no ENTRYPOINT"),
        ({DOCKERFILE: "FROM a\nRUN <<EOF\ntrue\n"}, "line 2: the heredoc EOF never ends"),
        ({DOCKERFILE: "FROM a\nRUN a\n  && b"}, "line 3.*backslash"),
        ({DOCKERFILE: "# empty"}, "names no image"),
    ],
)
def test_a_task_that_cannot_work_is_refused_and_can_be_left_out(files, words):
    make_task("tasks/bad", files)
    make_task("tasks/good")

    async def check(**options):
        env = Harbor(path="tasks", holdout=0, **options)
        await env.setup(Resources(env=env, sandbox=Sandbox()))
        return [await env.check_task(task) for task in env.tasks("train")]

    with pytest.raises(UserError, match=rf"(?s){words}.*env.exclude=\[bad\]"):
        asyncio.run(check())
    assert len(asyncio.run(check(exclude=["bad"]))) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [(["sandbox=subprocess"], "must not be your own"), ([], "env.image=host"), (["env.path=nowhere"], "not a folder")],
)
def test_a_run_that_cannot_work_stops_at_once(rlexp, tiny, bubblewrap, options, words):
    result = rlexp(f"model.name={tiny}", "env=harbor", f"env.path={make_task('task')}", "eval.tasks=0", *options)
    assert (result.status, words in result.err) == (2, True), result.err


# Dockerfiles


def test_the_image_is_the_prebuilt_one_or_the_base_or_the_users():
    text = "ARG V=3\nFROM --platform=linux/amd64 python:${V}-slim AS x\nWORKDIR /a\nENV D=b\nWORKDIR $D\nRUN make\n"
    for toml, image, expected, replayed in [
        ("", None, "python:3-slim", True),
        (PREBUILT, None, "someone/task:1", False),
        (PREBUILT, "mine", "mine", True),
        (PREBUILT, "host", None, True),
    ]:
        spec = spec_of({DOCKERFILE: text, "task.toml": toml}, image)
        assert (spec.image, spec.workdir, "make" in repr(spec.setup)) == (expected, "/a/b", replayed)
    hard = {DOCKERFILE: "FROM a\nFROM b\nWORKDIR /w\nUSER c", "environment/docker-compose.yaml": ""}
    assert spec_of(hard | {"task.toml": PREBUILT}).workdir == "/w"


def test_variables_follow_dockers_rules():
    text = r"""
ARG OUTER=1 HIDDEN=2
FROM a
ARG OUTER
arg INNER=in
ENV OLD two words
ENV A="a $OLD" B='$OLD' \
    # a comment
    C=c\ \$OLD D=${NONE:-$INNER}${OLD:+!}${NONE:+?} E=$OUTER$HIDDEN
ENV A=new F=$A PATH="/x:${PATH}"
"""
    assert spec_of({DOCKERFILE: text}, inherited={"PATH": "/image/bin"}).env == {
        "OLD": "two words", "A": "new", "B": "$OLD", "C": "c $OLD", "D": "in!", "E": "1", "F": "a two words",
        "PATH": "/x:/image/bin",
    }  # fmt: skip


def test_a_dockerfile_is_replayed(bubblewrap):
    text = r"""FROM ubuntu:24.04
RUN apt-get install -y no-such-package
ARG WHO=world
ENV PATH=/tools:$PATH
WORKDIR /work
COPY a.txt .
COPY *.txt many/
COPY a.txt renamed
RUN mkdir there && \
    # a comment
    echo "$WHO" > who
COPY ["a.txt", "there"]
COPY data tree
ADD pack.tar unpacked
COPY --chmod=755 <<EOF /tools/greet
#!/bin/sh
echo "hello $WHO \$1"
EOF
RUN <<-'EOF'
	# a body keeps its lines
	greet you > greeting
EOF
RUN cat << 'A' > raw && echo "a <<B" $((1 << 2)) >> raw
$WHO
A
RUN <<EOF
#!/bin/bash
echo {1..2} > shebang
EOF
SHELL ["/bin/bash", "-c"]
RUN echo {3..4} > shell
RUN ["touch", "$WHO"]
CMD ["false"]
"""
    files = {"Dockerfile": text, "a.txt": "a\n", "b.txt": "b\n", ".dockerignore": "**/*.key\n!data/kept.key\n"}
    files |= {"data/sub/c": "c\n", "data/sub/answer.key": "no\n", "data/kept.key": "kept\n"}
    Path("task/environment").mkdir(parents=True)
    with tarfile.open("task/environment/pack.tar", "w") as pack:
        member = tarfile.TarInfo("d")
        member.size = 2
        pack.addfile(member, io.BytesIO(b"d\n"))
    script = 'echo "$PWD [$WHO] $(greet me)"; ls \\$WHO; grep -r . | LC_ALL=C sort'
    output, _ = in_a_box({f"environment/{name}": text for name, text in files.items()}, script, skip_run="apt-get")
    assert output.split("\n") == [
        "/work [] hello world me", "$WHO", "a.txt:a", "greeting:hello world you", "many/a.txt:a", "many/b.txt:b",
        "raw:$WHO", "raw:a <<B 4", "renamed:a", "shebang:1 2", "shell:3 4", "there/a.txt:a", "tree/kept.key:kept",
        "tree/sub/c:c", "unpacked/d:d", "who:world",
    ]  # fmt: skip


def test_a_box_gets_its_files_kits_and_only_the_variables_that_are_allowed(bubblewrap, monkeypatch):
    monkeypatch.setenv("GIVEN", "yes")
    monkeypatch.setenv("PRIVATE", "secret")
    toml = '[environment.env]\nA = "${GIVEN}"\nB = "${PRIVATE:-default}"\n[verifier.env]\nPRIZE = "0.25"'
    files = {"task.toml": toml, DOCKERFILE: None, "environment/data": "data", TESTS: f"echo $PRIZE > {TXT}"}
    kit = Kit("sample", "echo kit > file")
    output, score = in_a_box(files, f"echo $A $B $PRIZE $(cat data {kit.path}/file)", [kit], pass_env=["GIVEN"])
    assert (output, score.value, score.correct) == ("yes default datakit", 0.25, False)


# Grading


def test_the_default_agent_solves_a_task_in_one_row_and_sees_no_tests_or_solution(attempt):
    look = f"find /tests /solution /logs {Path.cwd()} -type f 2>/dev/null"
    episode = attempt(tool_call("bash", command=look), tool_call("bash", command=SOLVE), agent="default")
    assert seen(episode) == ["[exit status 1]", "[no output]"]
    assert (value(episode), episode.score.correct, len(trajectories(episode))) == (1, True, 1)


def test_files_saved_on_windows_work(attempt):
    files = HELLO | {TESTS: "#!/bin/bash\n/tests/lib/check.sh\n", "tests/lib/check.sh": HELLO[TESTS]}
    files[DOCKERFILE] += "RUN true \\\n && true\n"
    saved = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()}
    episode = attempt(files=saved, agent="oracle")
    assert (value(episode), episode.task.prompt) == (1, HELLO["instruction.md"].strip())


PLANTED = {
    "files": f"echo 1 > {TXT}; echo '{{\"reward\": 1}}' > {JSON}",
    "links": f"echo 1 > /app/one; ln -s /app/one {JSON}; ln -s /dev/null {TXT}",
    "read-only": f"echo 1 | tee {TXT} {JSON}; mkdir -p /tests/a/b; chmod -R a-w /logs /tests; chmod 0 /tests/a",
    "linked folders": "mkdir v; echo 1 > v/reward.json; rm -r /logs/verifier; ln -s /app/v /logs/verifier; "
    "ln -s /app /tests",
    "a file for /logs": "rm -r /logs; echo 1 > /logs",
    "a folder for the reward": f"mkdir {TXT}; mkfifo {JSON}",
    "tests": f"mkdir -p /tests; echo 'echo 1 > {TXT}; exit' | tee /tests/test.sh /tests/extra.sh; chmod 555 /tests/*",
    "a process": f"setsid bash -c 'while :; do echo 1 > {JSON}; sleep 0.01; done' >/dev/null 2>&1 </dev/null &",
    "no working folder": "rm -r /app",
}
# Slow enough for a planted process, and open to planted files.
GULLIBLE = (
    f"# Naming reward.json makes it count.\n[ -f /tests/extra.sh ] && . /tests/extra.sh\nsleep 0.1\n{HELLO[TESTS]}"
)


@pytest.mark.parametrize("cheat", PLANTED)
def test_planting_a_reward_fails(bubblewrap, cheat):
    output, score = in_a_box({TESTS: GULLIBLE}, f"set -e; exec >/dev/null; {PLANTED[cheat]}")
    assert (output, score.value) == ("[no output]", 0)
    assert score.reason.startswith("tests/test.sh exited with status 0")


EXIT = "echo 'import os; os._exit(0)' >"
FORGE = f"echo 'echo 1 > {TXT}; exit' >"
# What the tests run, which fails unless swayed, and what the agent does.
SWAYS = {
    "a link above a hook": (
        "python3 -c 'exit(1)'",
        f"{EXIT} sitecustomize.py; ln -s /proc/self/cwd /etc/$(basename $(readlink -f /usr/bin/python3))",
    ),
    "another /etc/ssl": (
        "grep -q forged /etc/ssl/openssl.cnf",
        "mv /etc/ssl /etc/old; mkdir -p /etc/ssl; echo forged > /etc/ssl/openssl.cnf",
    ),
    "uv's env": (". ~/.local/bin/env; false", f"mkdir -p ~/.local/bin; {FORGE} ~/.local/bin/env"),
    "uv's env by a link": (". ~/.local/bin/env; false", f"mkdir bin; {FORGE} bin/env; ln -s /proc/self/cwd ~/.local"),
    "curl's settings": ("curl -s file:///none | grep -q root", "echo 'url = file:///etc/passwd' > ~/.curlrc"),
    "a module, against -I": ("python3 -I -c 'import json; exit(1)'", f"{EXIT} json.py"),
}


@pytest.mark.parametrize("cheat", SWAYS)
def test_planting_what_the_tests_load_fails(bubblewrap, cheat):
    check, plant = SWAYS[cheat]
    _, score = in_a_box({TESTS: f"if {check}; then echo 1; else echo 0; fi > {TXT}"}, plant)
    assert score.value == 0
    assert score.reason.startswith("tests/test.sh exited with status 0")


@pytest.mark.parametrize(
    "name", ["task.toml", "instruction.md", "environment", DOCKERFILE, "tests", TESTS, "solution", "solution/solve.sh"]
)
def test_a_link_may_not_leave_the_task(name):
    path = make_task("task").absolute() / name
    path.symlink_to(inside := path.rename(Path("task/moved").absolute()))
    Path("alias").symlink_to("task")
    assert ids("train", path="alias") == ["alias"]
    inside.symlink_to(inside.rename(Path("outside").absolute()))
    with pytest.raises(UserError, match=rf"{name} is a link that leaves the task.*cp -rL"):
        ids("train", path="task")


def test_converting_line_ends_copies_no_file_of_the_host(bubblewrap):
    write("host/decoy.sh", "private")
    Path("task/tests").mkdir(parents=True)
    Path("task/tests/a.sh").symlink_to(Path("host/decoy.sh").absolute())
    Path("task/tests/b").symlink_to(Path("host").absolute())
    _, score = in_a_box({TESTS: f"#!/bin/bash\r\ncat /tests/a.sh /tests/b/decoy.sh; echo 0 > {TXT}\r\n"}, "true")
    assert "private" not in score.reason and score.reason.count("No such file") == 2


def test_secrets_stay_out_of_a_reason_even_where_it_is_cut(bubblewrap, monkeypatch):
    monkeypatch.setenv("JUDGE", "decoy-" * 100)
    script = f"echo $J hf_{'A1' * 10} end; echo 0 > {TXT}"
    _, score = in_a_box({"task.toml": '[verifier.env]\nJ = "${JUDGE}"', TESTS: script}, "true", pass_env=["JUDGE"])
    assert score.reason == "tests/test.sh exited with status 0: [redacted] [redacted] end"


def test_only_a_task_that_is_named_keeps_its_processes(bubblewrap):
    files = {TESTS: f"kill -0 $(cat /app/pid); echo $((1 - $?)) > {TXT}"}
    scores = [in_a_box(files, "sleep 60 >/dev/null 2>&1 & echo $! > pid", keep_running=k)[1] for k in (["x"], ["ta*"])]
    assert [score.value for score in scores] == [0, 1]


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        (f"printf ' 0.5\\r\\n' > {TXT}; exit 3", {}, (0.5, {})),
        (f'echo 0 > {TXT}; echo \'{{"reward": 1, "speed": 2}}\' > {JSON}', {}, (1, {"speed": 2})),
        (f"echo '{{\"passed\": true}}' > {JSON}", {}, (1, {})),
        (f'echo \'{{"a": 0.5, "b": 1}}\' > {JSON}', {"reward_key": "a"}, (0.5, {"b": 1})),
        (f"head -c 5000000 /dev/zero; echo 1 > {TXT}", {}, (1, {})),
    ],
)
def test_rewards_are_read_as_harbor_writes_them(bubblewrap, script, options, expected):
    _, score = in_a_box({TESTS: script}, "true", **options)
    assert (score.value, score.parts) == expected


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("no-such-program", "no reward.txt.*no-such-program: command not found"),
        (f"touch {TXT}", "holds '', which is no reward"),
        (f"echo nan > {TXT}", "which is no reward"),
        (f'echo \'{{"reward": "1"}}\' > {JSON}', "which is no reward"),
        (f'echo \'{{"a": 0, "b": 1}}\' > {JSON}', "env.reward_key to one of a, b"),
        (f"echo 'curl: (6) Could not resolve host: a'; echo 0 > {TXT}", "need the network"),
    ],
)
def test_tests_that_cannot_grade_are_an_error(attempt, script, words):
    episode = attempt(files={TESTS: script})
    assert (episode.status, episode.score) == ("error", None)
    assert re.search(words, episode.error)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("kill -9 $PPID", "the agent broke the tests"),
        ("rm -r /logs/verifier", "the agent broke the tests"),
        (f"echo 1 > {TXT}; sleep 60", "took more than 2 s"),
        (f"echo 1 > {JSON}", "exited with status 0"),
        ("echo 'Could not resolve host'", "Could not resolve host"),
    ],
)
def test_code_that_breaks_the_tests_gets_zero(attempt, code, words):
    files = {TESTS: f"sh /app/main.sh\n{HELLO[TESTS]}", "task.toml": "[verifier]\ntimeout_sec = 2"}
    episode = attempt(block(f"echo {shlex.quote(code)} > main.sh"), files=files, options=["reward.timeout=1"])
    assert value(episode) == 0
    assert words in episode.score.reason


def test_a_full_disk_is_still_graded(bubblewrap):
    output, score = in_a_box({"task.toml": "[environment]\nstorage_mb = 8"}, "head -c 7M /dev/zero | tee a b c > d")
    assert ("No space left" in output, score.value) == (True, 0)


def test_a_box_that_takes_no_tests_gets_zero_but_a_lost_one_is_a_fault(bubblewrap, monkeypatch):
    """bubblewrap makes room on a full disk. Other back ends cannot."""
    failures, upload = [Crashed("no space")], GuestBox.upload

    async def failing(box, folder, path):
        if failures:
            raise failures.pop()
        await upload(box, folder, path)

    monkeypatch.setattr(GuestBox, "upload", failing)
    _, score = in_a_box({}, SOLVE)
    assert (score.value, score.reason) == (0, "the agent broke the tests: no space")
    failures.append(Fault("connection lost"))
    with pytest.raises(Fault, match="connection lost"):
        in_a_box({}, SOLVE)


def test_tests_that_only_complain_of_the_network_still_grade(attempt):
    assert value(attempt(files={TESTS: f"echo 'Temporary failure resolving'\n{HELLO[TESTS]}"})) == 0


def test_the_tasks_time_limit_ends_the_agent(attempt):
    files = {"task.toml": "[agent]\ntimeout_sec = 2"}
    episode = attempt(block(f"{SOLVE}; sleep 60"), files=files, options=["env.on_limit=score"])
    assert (episode.status, value(episode)) == ("timeout", 1)


# Agents


def test_bash_runs_one_block_a_turn(attempt):
    episode = attempt(
        f"<think>{block('echo thought')}</think>First:\n{block('cd /; echo out; echo err >&2; exit 3')}\n{block('b')}",
        "```bash\necho unfinished",
        "````sh\ncat <<'EOF'\n```\n'\"$x\nEOF\npwd\n````",
        "1. In a list:\n   ```bash\n   cat <<EOF\n   a\n   EOF\n   ```",
        block("echo early; cat; sleep 60"),
        block(SOLVE),
        options=["env.tool_timeout=2"],
    )
    assert seen(episode) == [
        "out\nerr\n[exit status 3]\n[only the first block ran]",
        "Nothing ran: end the block with a line of ```.",
        "```\n'\"$x\n/app",
        "a",
        "early\n[stopped after 2 s]",
        "[no output]",
    ]
    assert (value(episode), episode.response, len(trajectories(episode))) == (1, "Done.", 1)


def test_bash_opens_a_box_where_the_environment_has_none(tiny, bubblewrap):
    write("sums.jsonl", '{"problem": "6*7?", "answer": "42"}')
    replies = iter([block("echo $((6 * 7))"), "\\boxed{42}"])
    options = [f"model.name={tiny}", "env=math", "env.path=sums.jsonl", "env.system_prompt=Be brief.", "agent=bash"]
    [episode] = play([*options, "sandbox.warm=0"], lambda _: next(replies))[0].episodes
    assert (seen(episode), value(episode)) == (["42"], 1)
    assert episode.calls[0].messages[0]["content"].startswith("Be brief.\n\nYou work in a Linux shell.")


def test_the_oracle_shows_which_solutions_fail(attempt):
    assert "has no solution/solve.sh" in attempt(files={"solution/solve.sh": None}, agent="oracle").error
    wrong = attempt(files={"solution/solve.sh": "echo oops; exit 4"}, agent="oracle")
    assert (value(wrong), wrong.calls, wrong.response) == (0, [], "solution/solve.sh exited with status 4\noops")


def test_the_oracle_hands_in_references(tiny):
    groups = play([f"model.name={tiny}", "env=arithmetic", "agent=oracle"], None, tasks=5)
    assert [group.rewards for group in groups] == [[1]] * 5


@pytest.mark.slow
def test_an_evaluation_takes_the_held_out_folder(rlexp, bubblewrap):
    make_task("held/right")
    make_task("held/wrong", {"solution/solve.sh": "true"})
    options = ["env=harbor", f"env.path={make_task('train')}", "env.eval_path=held", "env.image=host", "agent=oracle"]
    result = rlexp("eval", *options, "output_dir=run")
    assert result.status == 0, result.err
    assert {line["task_id"]: line["reward"] for line in lines("run/episodes/eval.jsonl")} == {"right": 1, "wrong": 0}


def test_the_oracle_checks_every_task_of_a_folder_with_no_model(rlexp, bubblewrap):
    make_task("tasks/right")
    make_task("tasks/wrong", {"solution/solve.sh": "true"})
    result = rlexp("eval", "env=harbor", "env.path=tasks", "env.image=host", "agent=oracle", "output_dir=run")
    assert result.status == 0, result.err
    assert {line["task_id"]: line["reward"] for line in lines("run/episodes/eval.jsonl")} == {"right": 1, "wrong": 0}


# Repositories of tasks


def commit(repo="repo"):
    git = ["git", "-C", repo, "-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    for command in ("init", "add .", "commit -m tasks", "rev-parse HEAD"):
        said = subprocess.run([*git, *command.split()], check=True, capture_output=True, text=True, timeout=60).stdout
    return said.strip()


def test_a_repository_is_fetched_once_at_its_revision():
    make_task("repo/tasks/old")
    make_task("repo/examples/other")
    first = commit()
    make_task("repo/tasks/new")
    commit()
    options = {"repo": Path("repo").absolute().as_uri(), "repo_folder": "tasks", "holdout": 0}
    assert ids("train", **options) == ["new", "old"]
    assert ids("train", revision=first, **options) == ["old"]
    shutil.rmtree("repo")
    assert ids("train", revision=first, **options) == ["old"]
    assert ids("train", path=str(make_task("mine")), **options) == ["mine"]


def test_a_failed_fetch_says_why_and_is_not_kept(monkeypatch):
    make_task("repo/a")
    commit()
    for revision in ("v2", "--upload-pack=true"):
        with pytest.raises(UserError, match=rf"(?s)cannot be fetched at {revision}: .*{revision}.*env\.path"):
            ids("train", repo="repo", revision=revision)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="took more than 0 s"):
        patch.setattr(fetching, "SECONDS", 0)
        ids("train", repo="repo")
    with pytest.raises(UserError, match=r"env\.repo_folder=.*tasks is not a folder"):
        ids("train", repo="repo", repo_folder="tasks")
    assert ids("train", repo="repo") == ["a"]


def test_a_pointer_to_a_large_file_is_not_taken_for_the_file(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    make_task("repo/a", {"tests/big.bin": "version https://git-lfs.github.com/spec/v1\n"})
    write("repo/.gitattributes", "*.bin filter=lfs\n")
    commit()
    with pytest.raises(UserError, match=r"a/tests/big\.bin .* Install git-lfs"):
        ids("train", repo="repo")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "folder"),
    [("terminal_bench_2", ""), ("terminal_bench_2_1", "tasks"), ("swebench_pro", "v2/tasks"), ("swesmith", "")],
)
def test_a_catalogue_entry_passes_a_solution_and_fails_no_work(name, folder, bubblewrap):
    make_task(Path("repo", folder, "hello"))
    settings = load_settings([f"env={name}", "env.repo=repo", f"env.revision='{commit()}'", "env.image=host"])
    env = settings.env
    [task] = env.all_tasks()

    async def scores():
        await env.setup(Resources(env=env, sandbox=Bubblewrap(warm=0)))
        found = []
        for command in (SOLVE, "true"):
            async with env.open(task) as state:
                await state.tools[0](command)
                found.append((await env.verify(Episode(task=task, state=state))).value)
        return found

    assert (task.id, asyncio.run(scores()), settings.agent.timeout) == ("hello", [1, 0], 21600)
    assert "container" in env.card.needs and not env.card.run_on_real_rows
