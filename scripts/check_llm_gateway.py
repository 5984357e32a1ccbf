#!/usr/bin/env python3
"""Puts the llm_gateway example before an engine of two slots, and checks it with the official clients.

    pip install openai anthropic
    scripts/check_llm_gateway.py http://127.0.0.1:8000

It loads the engine for a few minutes, so use one of your own. See docs/llm.md.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request

import anthropic
import openai

import servers

FLOOD_CLIENTS = 16
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
failures = []


def check(holds, finding):
    print("ok    " if holds else "FAILED", finding, flush=True)
    if not holds:
        failures.append(finding)


def wait_until(holds, seconds=30):
    deadline = time.monotonic() + seconds
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds()


class Gateway:
    def __init__(self, folder, engine, model, program):
        self.policy = folder / "policy.toml"
        self.set_policy(capacity=32, queue_budget=1024)
        config = folder / "gateway.toml"
        config.write_text(
            'listen = "127.0.0.1:0"\nadmin_listen = "127.0.0.1:0"\n'
            'keys = { sk-flood = "flood", sk-quiet = "quiet" }\n'
            f"partition.pool = {{ models = [{json.dumps(model)}], replicas = [{json.dumps(engine)}] }}\n"
        )
        self.process = subprocess.Popen([program, "gateway", config], stdout=subprocess.PIPE, text=True)
        lines = [self.process.stdout.readline() for _ in range(2)]
        if not all(lines):
            sys.exit("the gateway did not start")
        self.url, self.admin = (line.split()[-1] for line in lines)
        # The usage lines follow.
        threading.Thread(target=self.process.stdout.read, daemon=True).start()

    def set_policy(self, capacity, queue_budget):
        self.policy.write_text(
            f'version = 1\ncharge = "cost"\nqueue_timeout = "10m"\n'
            f"[partition.pool]\ncapacity = {capacity}\nqueue_budget = {queue_budget}\n"
        )

    def read(self, path):
        with urllib.request.urlopen(self.admin + path, timeout=10) as response:
            return response.read().decode()

    def pool(self):
        return json.loads(self.read("/?format=json"))["partitions"][0]

    def charged(self):
        wait_until(lambda: self.pool()["in_flight"] == 0)
        lines = self.read("/metrics").splitlines()
        return sum(int(line.split()[-1]) for line in lines if line.startswith("fair_admission_settled_cost_total"))


def ask(client, model, max_tokens=16, **options):
    return client.chat.completions.create(
        model=model, messages=MESSAGES, max_tokens=max_tokens, extra_body={"ignore_eos": True}, **options
    )


def check_charges(gateway, model):
    client = openai.OpenAI(base_url=gateway.url, api_key="sk-quiet")
    before = gateway.charged()
    answer = ask(client, model)
    charged, used = gateway.charged() - before, answer.usage.total_tokens
    check(answer.choices[0].message.content and charged == used, f"plain call: charged {charged}, reported {used}")

    before = gateway.charged()
    chunks = list(ask(client, model, stream=True, stream_options={"include_usage": True}))
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    charged, used = gateway.charged() - before, chunks[-1].usage.total_tokens
    check(text and charged == used, f"streamed call: charged {charged}, reported {used}")


def check_anthropic(gateway, model):
    def client(key):
        return anthropic.Anthropic(base_url=gateway.url.removesuffix("/v1"), api_key=key, max_retries=0)

    try:
        client("sk-unknown").messages.create(model=model, messages=MESSAGES, max_tokens=8)
    except anthropic.AuthenticationError as error:
        check(error.body["type"] == "error", f"Anthropic's client reads a refusal: {error.body['error']['type']}")
    try:
        before = gateway.charged()
        with client("sk-quiet").messages.stream(model=model, messages=MESSAGES, max_tokens=8) as stream:
            usage = stream.get_final_message().usage
    except anthropic.NotFoundError:
        return print("skipped: the engine has no Messages API")
    charged, used = (
        gateway.charged() - before,
        usage.input_tokens + (usage.cache_read_input_tokens or 0) + usage.output_tokens,
    )
    check(charged == used, f"Messages stream: charged {charged}, reported {used}")
    before = gateway.charged()
    counted = client("sk-quiet").messages.count_tokens(model=model, messages=MESSAGES).input_tokens
    charged = gateway.charged() - before
    check(charged < counted / 10, f"counting {counted} tokens: charged {charged}")


class Flood:
    """One key that keeps many streams going, and counts their tokens."""

    def __init__(self, url, model):
        self.url, self.model, self.tokens, self.stopping = url, model, [], False
        self.threads = [threading.Thread(target=self.send) for _ in range(FLOOD_CLIENTS)]

    def stream(self, client):
        """Returns the seconds to the first token."""
        start, first = time.monotonic(), None
        for chunk in ask(client, self.model, stream=True):
            if any(choice.delta.content for choice in chunk.choices):
                self.tokens.append(time.monotonic())
                first = first or time.monotonic()
        return first - start

    def send(self):
        client = openai.OpenAI(base_url=self.url, api_key="sk-flood", max_retries=0)
        try:
            while not self.stopping:
                self.stream(client)
        except openai.OpenAIError as error:
            check(False, f"a request of the flood failed: {error}")

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.stopping = True
        for thread in self.threads:
            thread.join()


def check_ceiling(gateway, model):
    with Flood(gateway.url, model):
        wait_until(lambda: gateway.pool()["ceiling"] <= 4, 60)
        ceilings = set()
        for _ in range(20):
            time.sleep(0.25)
            ceilings.add(gateway.pool()["ceiling"])
    check(max(ceilings) <= 4, f"with a static capacity of 32, the ceiling settled at {sorted(ceilings)}")


def measure(url, model, seconds):
    """The quiet key's times to the first token, and everyone's tokens a second."""
    client = openai.OpenAI(base_url=url, api_key="sk-quiet", max_retries=0)
    with Flood(url, model) as flood:
        flood.stream(client)
        start, waits = time.monotonic(), []
        while time.monotonic() < start + seconds:
            waits.append(flood.stream(client))
        return waits, sum(at >= start for at in flood.tokens) / (time.monotonic() - start)


def check_fairness(gateway, engine, model, seconds):
    # The two take turns, so that a machine whose speed drifts favours neither.
    runs = {engine + "/v1": [], gateway.url: []}
    for url in [*runs, *reversed(runs)] * 2:
        runs[url].append(measure(url, model, seconds / 4))
    direct, fair = (statistics.median(wait for waits, _ in run for wait in waits) for run in runs.values())
    check(fair <= direct / 3, f"quiet key's median time to first token: {fair:.2f} s, against {direct:.2f} s direct")
    direct, fair = (statistics.mean(rate for _, rate in run) for run in runs.values())
    check(fair >= 0.9 * direct, f"total tokens a second: {fair:.1f}, against {direct:.1f} direct")


def check_retry(gateway, model):
    gateway.set_policy(capacity=1, queue_budget=0)
    wait_until(lambda: gateway.pool()["capacity"] == 1)
    blocker = ask(openai.OpenAI(base_url=gateway.url, api_key="sk-flood"), model, max_tokens=900, stream=True)
    sent, answers = [], []

    def on_response(response):
        answers.append((time.monotonic(), response))
        blocker.close()

    hooks = {"request": [lambda _: sent.append(time.monotonic())], "response": [on_response]}
    watched = openai.DefaultHttpxClient(event_hooks=hooks)
    ask(openai.OpenAI(base_url=gateway.url, api_key="sk-quiet", http_client=watched), model)
    statuses = [response.status_code for _, response in answers]
    refused_at, refusal = answers[0]
    asked, waited = int(refusal.headers.get("retry-after-ms", 0)) / 1000, sent[-1] - refused_at
    # Left to itself, the client would come back within half a second.
    check(
        statuses == [429, 200] and waited >= asked >= 1,
        f"statuses {statuses}: told to wait {asked} s, it waited {waited:.2f} s",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", help="the engine's URL, without /v1")
    parser.add_argument(
        "--seconds", type=float, default=120, help="how long to time each side of the flood; 0 skips it"
    )
    parser.add_argument("--program", help="the program fair-admission [default: build it]")
    arguments = parser.parse_args()
    engine = arguments.engine.rstrip("/")
    try:
        model = openai.OpenAI(base_url=engine + "/v1", api_key="none").models.list().data[0].id
    except openai.OpenAIError as error:
        sys.exit(f"cannot list the models at {engine}: {error}")

    with tempfile.TemporaryDirectory() as folder:
        gateway = Gateway(pathlib.Path(folder), engine, model, arguments.program or servers.build())
        try:
            check_charges(gateway, model)
            check_anthropic(gateway, model)
            check_ceiling(gateway, model)
            if arguments.seconds:
                check_fairness(gateway, engine, model, arguments.seconds)
            check_retry(gateway, model)
        finally:
            gateway.process.kill()
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
