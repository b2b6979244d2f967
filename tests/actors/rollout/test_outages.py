"""An outside service's fault is played again, and the policy's is trained against."""

import asyncio
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import suppress
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
import requests

from actors.rollout.env_calls import EnvCalls, EnvCrash, guarded
from actors.rollout.limits import require_few_errors, require_few_faults
from t2spo_ray.config import Config
from t2spo_ray.errors import T2spoError
from tests.helpers import episode
from tests.own_code import group, reward


class Service(BaseHTTPRequestHandler):
    """The path's first part says what goes wrong; `next` takes that from the server's list."""

    def do_GET(self):
        trouble = self.path.split("/")[1]
        if trouble == "next":
            trouble = self.server.troubles.pop(0)
        if trouble == "silent":
            with suppress(OSError):
                self.rfile.read(1)  # until the client hangs up
        elif trouble != "reset":
            self.send_response(200 if trouble == "cut" else int(trouble))
            self.send_header("Content-Length", "9" if trouble == "cut" else "0")
            self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.url, server.retry_after = f"http://127.0.0.1:{server.server_port}", "7"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


async def by_aiohttp(url, timeout):
    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout(timeout)) as session:
        await (await session.get(url)).read()


async def within_wait_for(url, timeout):
    async with httpx.AsyncClient(timeout=None, verify=False) as client:
        (await asyncio.wait_for(client.get(url), max(timeout, 0.3))).raise_for_status()


def by_sdk(maker):
    return lambda url, timeout: maker(base_url=url, api_key="none", max_retries=0, timeout=timeout).models.list()


CLIENTS = {
    "urllib": lambda url, timeout: urllib.request.urlopen(url, timeout=timeout).read(),
    "requests": lambda url, timeout: requests.get(url, timeout=timeout).raise_for_status(),
    "httpx": lambda url, timeout: httpx.get(url, timeout=timeout, verify=False).raise_for_status(),
    "httpx2": lambda url, timeout: httpx2.get(url, timeout=timeout, verify=False).raise_for_status(),
    "aiohttp": lambda *arguments: asyncio.run(by_aiohttp(*arguments)),
    "wait_for": lambda *arguments: asyncio.run(within_wait_for(*arguments)),
    "openai": by_sdk(openai.OpenAI),
    "anthropic": by_sdk(anthropic.Anthropic),
}


def crash_of(function, *arguments):
    with pytest.raises(EnvCrash) as caught:
        guarded(function, *arguments)
    return caught.value


@pytest.mark.parametrize("client", CLIENTS)
def test_each_clients_errors_are_told_apart_by_type_and_status(server, client):
    waits = {"429": 7, "503": 7, "500": 7, "reset": 0, "cut": 0, "silent": 0, "400": None, "404": None}
    for trouble, wait in waits.items():
        crash = crash_of(CLIENTS[client], f"{server.url}/{trouble}", 0.05 if trouble == "silent" else 60)
        assert (crash.retry_after, bool(crash.traceback)) == (wait, wait is None), trouble
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert crash_of(CLIENTS[client], f"http://127.0.0.1:{unused.getsockname()[1]}", 60).retry_after == 0


def test_retry_after_may_be_a_date_or_nonsense(server, monkeypatch):
    for header, wait in {formatdate(time.time() + 9000, usegmt=True): 9000, "soon": 0, "-5": 0}.items():
        monkeypatch.setattr(server, "retry_after", header)
        assert crash_of(CLIENTS["requests"], f"{server.url}/429", 60).retry_after == pytest.approx(wait, rel=0.2)


def test_an_outage_counts_also_behind_another_error(server):
    def wrapped():
        try:
            CLIENTS["httpx"](f"{server.url}/503", 60)
        except httpx.HTTPError as error:
            raise ExceptionGroup("graders", [ValueError(), error]) from None

    assert crash_of(wrapped).retry_after == 7


def test_a_games_own_errors_and_its_limits_on_the_policys_code_are_the_policys():
    class NotConnectedError(ValueError):
        pass

    def move():
        raise NotConnectedError

    assert "NotConnectedError" in crash_of(move).traceback
    assert "TimeoutExpired" in crash_of(lambda: subprocess.run(["sleep", "60"], timeout=0.01)).traceback
    assert "TimeoutError" in crash_of(asyncio.run, asyncio.wait_for(asyncio.sleep(60), 0.01)).traceback


def test_an_episode_waits_as_it_is_told_and_then_earns_its_reward(server, tmp_path, monkeypatch):
    async def pause(self, seconds):
        waits.append(seconds)

    waits = []
    monkeypatch.setattr(EnvCalls, "pause", pause)
    server.troubles = ["429", "reset", "503", "200"]
    source = f"import urllib.request\ndef reward(row, reply): return urllib.request.urlopen('{server.url}/next').status"
    (played,) = group(reward(tmp_path, source), ["a"], "rollout.retries=3", "rollout.retry_seconds=1")
    assert (played.score, played.error, played.fault) == (200, "", "")
    assert 7 <= waits[0] <= 8 and 3 <= waits[1] <= 6 and 9 <= waits[2] <= 18


@pytest.mark.parametrize(
    ("check", "field", "most"), [(require_few_faults, "fault", 2), (require_few_errors, "error", 7)]
)
def test_a_round_with_too_many_faults_or_errors_stops_the_run(check, field, most):
    def batch(bad):
        return [replace(episode(1), **{field: "why" * (at < bad)}) for at in range(10)]

    check(batch(most), Config())
    with pytest.raises(T2spoError, match=rf"{most + 1} of 10 episodes .* over rollout\.max_"):
        check(batch(most + 1), Config())
