"""`rlexp serve buffer`: Atropos's protocol, what it refuses, and who may call it."""

import gzip
import itertools
import random
import sqlite3
import time
from collections import Counter

import pytest
from services import TRAINER, Client, Running, buffer, free_port, group, marks

pytestmark = pytest.mark.long

SECRET = "s3cret-0123456789abcdef"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    limits = "serve.max_request_mb=1", "serve.max_groups=40", "mix.patience=1"
    with buffer(*limits, folder=folder, name=folder / "log") as client:
        yield client


@pytest.fixture
def api(shared):
    assert shared.get("reset_data") == "Reset successful"
    return shared


def test_the_routes_before_and_after_a_trainer_starts(api):
    joining = {"max_token_length": 9, "desired_name": None, "weight": 1, "group_size": 2}
    assert api.get("") == {"message": "AtroposLib API"}
    assert (api.get("info"), api.get("wandb_info")["project"]) == ({"batch_size": -1, "max_token_len": -1}, None)
    assert (api.get("batch")["status"], api.get("latest_example")["tokens"]) == ("error", [])
    assert isinstance(api.post("register", TRAINER)["uuid"], int) and api.post("register", TRAINER | {"batch_size": 9})
    assert api.post("register-env", joining) == {"status": "wait for trainer to start"}
    assert (api.get("batch"), api.get("info")["batch_size"], api.get("wandb_info")["group"]) == (
        {"batch": None},
        4,
        "g",
    )
    assert api.post("register-env", joining) == {
        "status": "success", "env_id": 0, "wandb_name": "atropos_0", "checkpoint_dir": "c", "starting_step": 0,
        "checkpoint_interval": 2, "num_steps": 100,
    }  # fmt: skip
    empty = {"advantages": [], "overrides": [], "group_overrides": {}, "messages": [], "unknown": 1}
    assert api.send("POST", "scored_data", group(1, 0, **empty), packed=True) == (200, {"status": "received"})
    assert api.post("scored_data_list", [group(2, 0), group(3)]) == {"status": "received", "groups_processed": 2}
    assert (api.get("status"), api.get("latest_example")["scores"]) == ({"current_step": 0, "queue_size": 3}, [3, 0])
    batch = api.get("batch")["batch"]
    assert marks(batch) == [1, 2] and len(batch[0]) == 14 and batch[1]["overrides"] is None
    assert api.get("status-env", {"env_id": 0}) == {
        "current_step": 1, "queue_size": 1, "unallocated_fraction": 1, "self_queue_size": 1, "max_group_size": 2,
        "env_weight": 1,
    }  # fmt: skip
    assert [api.post("disconnect-env", {"env_id": n})["status"] for n in (0, 7)] == ["success", "failure"]
    assert api.counts["no_logprobs"] == 3


def test_a_retried_push_counts_once_even_after_it_was_served(api):
    api.start_trainer(batch_size=2)
    for _ in range(2):
        assert api.send("POST", "scored_data", group(1), packed=True)[0] == 200
        api.post("scored_data_list", [group(2), group(2)])
        served = [marks(batch) for batch in iter(lambda: api.get("batch")["batch"], None)]
        assert served == ([[1], [2], [2]] if not api.counts["repeated"] else [])
    assert (api.counts["received"], api.counts["repeated"]) == (3, 3)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"masks": [[-100, 6, 7, 9], [-100]]}, "Sequence 1: 'masks' has 1 entries for 4 tokens"),
        ({"scores": [1]}, "'scores' has 1 entries, and 'tokens' has 2"),
        ({"scores": [1, float("nan")]}, "NaN"),
        ({"advantages": [[0, 0, 0, float("inf")], []]}, "'advantages' holds NaN"),
        ({"inference_logprobs": [[1, 1, 1, -1]] * 2}, "above 0 at a trained token"),
        ({"masks": [[0, 0, 1, 1]] * 2}, "own id"),
        ({"tokens": [[5, 6, -7, 9]] * 2}, "id -7, outside"),
        ({"tokens": [[5, 6, 10**400, 9]] * 2}, "infinite"),
        ({"tokens": [[5, 6, "x", 9]] * 2}, "tokens.0.2"),
        ({"tokens": [], "masks": [], "scores": []}, "no sequences"),
        ({"distill_token_ids": [[[], [1], [1], [1]]] * 2}, "differ in shape"),
        ({"overrides": [{"temperature": "hot"}]}, "temperature"),
    ],
)
def test_a_malformed_group_is_refused_alone_with_the_reason(api, change, reason):
    api.start_trainer()
    status, reply = api.send("POST", "scored_data", group(0) | change)
    assert status == 422 and reason in reply["detail"]
    (refused,) = api.post("scored_data_list", [group(1), group(0) | change, group(2)])["refused"]
    assert refused["index"] == 1 and reason in refused["reason"]
    assert (marks(api.get("batch")["batch"]), api.counts["refused"]) == ([1, 2], 2)


@pytest.mark.parametrize(
    ("body", "coding", "status", "reason"),
    [
        (gzip.compress(b" " * (300 << 20)), "gzip", 413, "Once unpacked"),
        (b" " * (1 << 20) + b"{}", "identity", 413, "serve.max_request_mb=1"),
        (gzip.compress(b"{}")[:-6], "gzip", 400, "gzip"),
        (b"{}", "br", 400, "gzip"),
        (b"[" * 100_000, "identity", 422, "JSON"),
    ],
    ids=["bomb", "large", "cut short", "other coding", "deep"],
)
def test_a_bad_body_is_refused(api, body, coding, status, reason):
    found, reply = api.send("POST", "scored_data", body, Content_Encoding=coding)
    assert (found, reason in reply["detail"], api.post("scored_data", group(1))["status"]) == (status, True, "received")


def test_a_full_queue_pushes_back_through_queue_size_and_only_past_its_cap_with_a_503(api):
    api.start_trainer()
    a, b = api.join("a"), api.join("b")
    sizes = [api.post("scored_data", group(n, a)) and api.queue_size(a) for n in range(4)]
    assert (sizes, api.queue_size(b)) == ([1, 2, 6, 6], 0)  # an environment pauses at 3 batches: 6 groups
    statuses = Counter(api.send("POST", "scored_data", group(n, a))[0] for n in range(4, 42))
    assert (statuses, api.counts["turned_away"]) == ({200: 36, 503: 2}, 2)


@pytest.mark.slow
def test_shares_hold_in_exact_batches_of_unlike_groups_with_a_slow_heavy_source(api):
    api.start_trainer(batch_size=12)
    heavy, light, numbers, served = api.join("heavy", 3, 4), api.join("light", 1, 2), itertools.count(), Counter()
    for turn in range(600):
        for env_id, size, turns in ((heavy, 4, 5), (light, 2, 1)):
            if turn % turns == 0 and api.queue_size(env_id) * size < 36:
                api.post("scored_data", group(next(numbers), env_id, size))
        batch = api.get("batch")["batch"] or []
        assert sum(len(one["scores"]) for one in batch) in (0, 12)
        served.update(one["env_id"] for one in batch for _ in one["scores"])
    assert served.total() > 500 and served[heavy] / served.total() == pytest.approx(0.75, abs=0.01)


def test_a_silent_source_is_waited_for_only_so_long_and_old_groups_are_dropped(api):
    api.start_trainer(batch_size=4)
    a, _ = api.join("a"), api.join("silent")
    api.post("scored_data_list", [group(n, a) for n in range(30)])
    assert api.get("batch") == {"batch": None}
    time.sleep(1.1)
    served = [marks(batch) for batch in iter(lambda: api.get("batch")["batch"], None)]
    assert (len(served), api.counts["stale"]) == (9, 12) and "silent is over 1 s late" in api.process.output


def test_a_dead_environment_leaves_the_others_their_weights(api):
    api.start_trainer(batch_size=16)
    a, b, _ = api.join("a", 3), api.join("b", -1), api.join("dead", 4)
    numbers, served = itertools.count(), Counter()
    while served.total() < 160:
        api.post("scored_data_list", [group(next(numbers), one) for one in (a, b) if api.queue_size(one) < 24])
        served.update(one["env_id"] for one in api.get("batch")["batch"] or ())
    assert served == {a: 120, b: 40}


def test_a_kill_loses_no_group_and_no_id():
    with buffer() as api:
        api.start_trainer()
        ids = api.join("a"), api.join("b")
        api.post("scored_data_list", [group(n, ids[n % 2]) for n in range(4)])
        first = api.get("batch")["batch"]
        api.process.kill()
        api.process.start()
        api.process.until(api.answers)
        assert (api.get("batch?step=0")["batch"], api.queue_size(ids[1]), api.join("c")) == (first, 1, 2)
        api.post("disconnect-env", {"env_id": 2})
        assert marks(first + api.get("batch")["batch"]) == [0, 1, 2, 3]
        with Running("serve", "buffer", "serve.port=0", "output_dir=queue", name="second") as second:
            assert second.process.wait(60) == 2 and "in use" in second.output


def test_a_later_format_is_not_touched(rlexp, tmp_path):
    with sqlite3.connect("queue.sqlite") as file:
        file.execute("PRAGMA user_version=2")
    done = rlexp("serve", "buffer", "serve.port=0", "output_dir=.")
    assert done.status == 2 and "has format 2" in done.err


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://page.example"}, {"Sec_Fetch_Site": "cross-site"}, {"Host": "page.example:80"}]
)
def test_a_web_page_is_refused(api, headers):
    api.start_trainer()
    assert (api.send("GET", "reset_data", **headers)[0], api.get("info")["batch_size"]) == (403, 4)


def test_another_address_needs_a_secret(rlexp, monkeypatch):
    words = "serve", "buffer", "serve.host=192.0.2.1", "output_dir=queue"
    assert "needs a secret" in rlexp(*words).err
    monkeypatch.setenv("RLEXP_SECRET", "short")
    assert "16 or more" in rlexp(*words).err


def test_a_secret_rides_in_the_path_or_a_header_and_is_never_written(tmp_path):
    with buffer(env={"RLEXP_SECRET": SECRET}) as api:
        wrong, right = Client(api.port, f"/{SECRET[:-1]}"), Client(api.port, f"/{SECRET}")
        assert [one.send("GET", "info")[0] for one in (api, wrong, right)] == [401, 401, 200]
        assert api.send("GET", "info", Authorization=f"Bearer {SECRET}", Host="node7")[0] == 200
        right.post("scored_data", group(1))
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_an_atropos_trainer_pulls_from_our_environment_and_a_model_server(tiny):
    model, port = f"model.name={tiny}", free_port()
    own = ["reward=format", "reward.pattern=[0-9]", "env.on_limit=score", "trainer.group_size=2"]
    with buffer(model) as api, Running("serve", "gateway", model, f"serve.port={port}", name="model") as gateway:
        api.start_trainer()
        foreign = group(1) | {"tokens": [random.Random(0).sample(range(130, 250), 40)] * 2, "masks": [[-100] * 40] * 2}
        assert "not in the model's tokens" in api.send("POST", "scored_data", foreign)[1]["detail"]
        assert "id 260, outside" in api.send("POST", "scored_data", group(1) | {"tokens": [[260] * 4] * 2})[1]["detail"]
        sampler = f"serve.sampler_url=http://127.0.0.1:{port}"
        with Running("serve", "env", *own, f"serve.url={api.url}", sampler, name="env") as env:
            env.until(lambda: api.get("status")["queue_size"] == 6)
            first, _ = api.get("batch")["batch"]
            env.process.terminate()
            env.finish()
        assert not api.get("rlexp/status")["sources"]["arithmetic"]["present"]
        tokens, masks, logprobs = (first[key][0] for key in ("tokens", "masks", "inference_logprobs"))
        scored = Client(port).post("generate", {"prompt": {"prompt_token_ids": tokens}, "prompt_logprobs": 2})
        expected = [
            1 if mask == -100 else top[str(mask)] for mask, top in zip(masks, scored["prompt_logprobs"], strict=True)
        ]
        assert logprobs == pytest.approx(expected, abs=1e-4) and min(logprobs) < 0, gateway.output
        assert first["messages"][0][-1]["role"] == "assistant"
