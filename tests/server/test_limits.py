"""Clients that are slow, silent or send too much."""

import concurrent.futures
import contextlib
import json
import re
import resource
import socket
import subprocess

import psutil
import pytest

from litert_executor.server import connections, limits
from tests import command
from tests.conversations.test_conversation import user
from tests.server.conftest import posted, sent, serving
from tests.server.test_openai_client import ASK
from tests.waiting import wait_for

CHAT = "chat/completions"
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
LONG = "x" * 7_000_000


@contextlib.contextmanager
def started(bundle, log, **settings):
    """The command, with its stderr in a file. Gives its address and its process."""
    arguments = [*command.COMMAND, "serve", bundle, "--port", "0", "--threads", "1"]
    with log.open("wb") as file, subprocess.Popen(arguments, stderr=file, **settings) as server:
        try:
            port = wait_for(lambda: re.search(r":(\d+)/v1\n", log.read_text()))[1]
            yield ("127.0.0.1", int(port)), psutil.Process(server.pid)
        finally:
            server.kill()


def until_closed(connection):
    """All that comes before the server closes a connection."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        for _ in range(10_000):
            part = connection.recv(1 << 16)
            if not part:
                break
            data += part
    return data


@pytest.mark.parametrize("opening", [b"", b"POST /v1/ch", HEAD % 100 + b"{", b"\0\r\n\r\n"], ids=repr)
def test_300_silent_connections_at_a_limit_of_256_files_keep_nobody_out(chatty_model, tmp_path, opening):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with started(chatty_model.bundle, tmp_path / "log", preexec_fn=limit_files) as (address, _):
        with contextlib.ExitStack() as silent:
            for _ in range(300):
                silent.enter_context(socket.create_connection(address, timeout=60)).sendall(opening)
            assert posted(address, CHAT, ASK)[0] == 200
        assert len((tmp_path / "log").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("opening", "answer"),
    [
        (b"", b""),
        (b"POST /v1/ch", b""),
        (b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nG", b"HTTP/1.1 200"),
        (HEAD % 100 + b"{", b"HTTP/1.1 408"),
        (HEAD % 10**9 + b"{", b"HTTP/1.1 413"),
    ],
    ids=["nothing", "half a head", "half a second head", "half a body", "half a refused body"],
)
def test_connection_that_stops_sending_is_closed(address, monkeypatch, opening, answer):
    monkeypatch.setattr(connections, "_HEAD_SECONDS", 0.3)
    monkeypatch.setattr(limits, "_PAUSE_SECONDS", 0.3)
    with socket.create_connection(address, timeout=60) as connection:
        connection.sendall(opening)
        assert until_closed(connection)[:12] == answer


def test_slow_answer_is_not_taken_for_a_slow_client(address, held, monkeypatch):
    monkeypatch.setattr(connections, "_HEAD_SECONDS", 0.3)
    with contextlib.closing(sent(address, "POST", f"/v1/{CHAT}", ASK)) as waiting:
        wait_for(lambda: held.stepped)
        with socket.create_connection(address, timeout=60) as younger:
            until_closed(younger)
        held.go_on.set()
        assert waiting.getresponse().status == 200


def test_stream_that_is_never_read_gives_up_its_place(served, monkeypatch):
    monkeypatch.setattr(connections, "_WRITE_SECONDS", 0.3)
    monkeypatch.setattr(limits, "MAX_OPEN_CHOICES", 1)
    wordy = {"stream": True, "max_tokens": 480, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    request = json.dumps(ASK | wordy).encode()
    with serving(served) as address, socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.settimeout(60)
        deaf.connect(address)
        deaf.sendall(HEAD % len(request) + request)
        assert deaf.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: posted(address, CHAT, ASK)[0] == 200)
        assert b"[DONE]" not in until_closed(deaf)


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


OVERSIZED = {
    "name": (CHAT, lambda: {LONG: 1}, "xxx"),
    "inner name": (CHAT, lambda: {"stream_options": {LONG: 1}}, "stream_options"),
    "shorter inner name": (CHAT, lambda: {"response_format": {LONG[:500_000]: 1}}, "response_format.xxx"),
    "value": (CHAT, lambda: {"temperature": LONG}, "temperature"),
    "shorter value": (CHAT, lambda: {"temperature": LONG[:50_000]}, "temperature"),
    "stop strings": (CHAT, lambda: {"stop": list(map(str, range(700_000)))}, "stop"),
    "stop string": ("completions", lambda: {"stop": LONG}, "stop"),
    "messages": (CHAT, lambda: {"messages": [user("")] * 250_000}, "messages"),
    "items": ("responses", lambda: {"input": [user("")] * 250_000}, "input"),
    "parts": (CHAT, lambda: {"messages": [user([{"type": "text", "text": ""}] * 250_000)]}, "messages"),
    "text": (CHAT, lambda: {"messages": [user(LONG)]}, "messages"),
    "field of a message": (CHAT, lambda: {"messages": [user("") | {"reasoning_content": LONG}]}, "messages"),
    "token ids": ("completions", lambda: {"prompt": [5] * 2_000_000}, "prompt"),
    "prompts": ("completions", lambda: {"prompt": ["a"] * 200_000}, "prompt"),
    "prompt of wrong types": ("completions", lambda: {"prompt": [[0.5] * 100_000, *[None] * 100_000]}, "prompt"),
    "choices": (CHAT, lambda: {"n": 10**4000}, "n"),
    "inner names": (CHAT, lambda: {"response_format": dict.fromkeys(map(str, range(100_000)), 1)}, "response_format.0"),
    "tools": (CHAT, lambda: {"tools": [{"type": "function", "function": {"name": "a"}}] * 100_000}, "tools"),
    "bias": (CHAT, lambda: {"logit_bias": dict.fromkeys(map(str, range(500_000)), 1)}, "logit_bias"),
    "echoed field": ("responses", lambda: {"metadata": {"a": LONG}}, "metadata"),
    "depth": ("responses", lambda: {"metadata": {"a": nested(500)}}, "metadata"),
    "fields": (CHAT, lambda: dict.fromkeys(map(str, range(400_000))), ""),
    "brackets": (CHAT, lambda: {"metadata": [[]] * 2_000_000}, ""),
}


@pytest.mark.parametrize(("route", "fields", "param"), OVERSIZED.values(), ids=list(OVERSIZED))
def test_oversized_field_gets_a_short_refusal_before_the_template_runs(
    address, served, monkeypatch, route, fields, param
):
    monkeypatch.setattr(served._engine.language.template, "render", lambda *_, **__: pytest.fail("it was rendered"))
    least = {CHAT: ASK, "completions": {"prompt": "a"}, "responses": {"input": "a"}}[route]
    status, answer = posted(address, route, least | fields())
    assert status == 400
    assert (answer["error"]["param"] or "").startswith(param)
    assert len(json.dumps(answer)) < 1000


def test_80_clients_with_7_mb_each_add_little_memory(chatty_model, tmp_path):
    request = json.dumps(ASK | {LONG: 1}).encode()
    with started(chatty_model.bundle, tmp_path / "log") as (address, server):
        before = server.memory_info().rss

        def refused(_):
            return posted(address, CHAT, request)[0], server.memory_info().rss

        with concurrent.futures.ThreadPoolExecutor(80) as pool:
            statuses, sizes = zip(*pool.map(refused, range(80)), strict=True)
    assert set(statuses) == {400}
    assert max(sizes) - before < 150e6


def test_warning_that_every_request_causes_is_logged_once(chatty_model, tmp_path):
    unenforceable = {"name": "a", "parameters": {"type": "object", "not": {"required": ["b"]}}}
    too_long_to_show = {"type": "json_schema", "json_schema": {"schema": {"const": "x" * 400}}}
    request = ASK | {"tools": [{"type": "function", "function": unenforceable}], "response_format": too_long_to_show}
    logs = []
    with started(chatty_model.bundle, tmp_path / "log") as (address, _):
        for _ in range(3):
            assert posted(address, CHAT, request)[0] == 200
            logs.append((tmp_path / "log").read_text())
    assert "litert-executor: " in logs[0] and logs[-1] == logs[0]
