"""Run in an environment's own Python: what verifiers gives to scripted replies, with no part of rlexp.

It reads a list of jobs from stdin, and writes the outcomes to the file that it is given.
"""

import asyncio
import gc
import importlib.util
import json
import random
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import numpy
import openai

REPLIES, ASKED = [], []


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        ASKED.append(body["messages"])
        message = REPLIES.pop(0)
        choice = {"index": 0, "finish_reason": "tool_calls" if message.get("tool_calls") else "stop"}
        head = {"id": "1", "object": "chat.completion", "created": 0, "model": "m"}
        text = json.dumps(head | {"choices": [choice | {"message": message}]})
        if body.get("stream"):
            calls = [call | {"index": n} for n, call in enumerate(message.get("tool_calls", []))]
            chunk = head | {
                "object": "chat.completion.chunk",
                "choices": [choice | {"delta": message | {"tool_calls": calls}}],
            }
            text = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if body.get("stream") else "application/json")
        self.end_headers()
        self.wfile.write(text.encode())


def load_classic(job):
    import verifiers as vf

    env = vf.load_environment(job["module"], **job["args"])
    for name in job.get("text_readers", ()):  # they expect dicts, and would grade a message's repr
        setattr(sys.modules[job["module"]], name, lambda completion: completion[-1]["content"])
    return env


async def play_classic(env, url, case):
    import verifiers as vf

    rows = (env.get_dataset if case["split"] == "train" else env.get_eval_dataset)()
    rows = rows.select([case["index"]] * case["size"])
    client = openai.AsyncOpenAI(base_url=url, api_key="unused")
    if version("verifiers") in ("0.1.6.post0", "0.1.7"):
        done = await env.a_generate(rows, client, "m")
        return [[reward, {k: v[n] for k, v in done.metrics.items()}] for n, reward in enumerate(done.reward)]
    if hasattr(vf, "OpenAIChatCompletionsClient"):
        client = vf.OpenAIChatCompletionsClient(client)
        rows = rows.remove_columns({"task"} & set(rows.column_names))  # a label, which these releases refuse
    outputs = await env.run_group(rows.to_list(), client, "m", env.sampling_args)
    assert not any(output.get("error") for output in outputs), outputs
    return [[output["reward"], output["metrics"]] for output in outputs]


def load_v1(job):
    import verifiers.v1 as vf

    data = {"taskset": {"id": job["module"]}}
    chat = {"runtime": {"type": "subprocess"}, "harness": {"id": "null"}}
    roles = vf.resolve_env_config({"taskset": {"id": job["module"]}}).agent_harnesses()
    return vf.load_environment(vf.resolve_env_config(data | dict.fromkeys(roles, chat)))


async def play_v1(env, url, case):
    import verifiers.v1 as vf

    (task,) = islice(env.taskset, case["index"], case["index"] + 1)
    context = vf.ModelContext("m", client=vf.EvalClientConfig(base_url=url, api_key_var="NO_KEY"))
    async with env.serving():
        episode = await env.run_episode(task, context)
    assert episode.ok, [trace.errors for trace in episode.traces]
    (first,) = (trace for trace in episode.traces if trace.agent.name == next(iter(env.config.agent_harnesses())))
    return [[first.reward, first.metrics | {name: got.score for name, got in first.rewards.items()}]]


def run(job, url):
    random.seed(0)
    numpy.random.seed(0)
    load, play = (load_v1, play_v1) if job["generation"] == "v1" else (load_classic, play_classic)
    env = load(job)

    async def outcome(case):
        REPLIES[:], ASKED[:] = case["replies"], []
        return {"scores": await play(env, url, case), "asked": list(ASKED)}

    async def outcomes():
        return [await outcome(case) for case in job["cases"]]

    return asyncio.run(outcomes())


if __name__ == "__main__":
    gc.disable()  # for speed
    if importlib.util.find_spec("nltk"):
        importlib.import_module("nltk").download = lambda *_, **__: True  # its data is there
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    found = [run(job, f"http://127.0.0.1:{server.server_port}/v1") for job in json.load(sys.stdin)]
    Path(sys.argv[1]).write_text(json.dumps(found))
    gc.freeze()
