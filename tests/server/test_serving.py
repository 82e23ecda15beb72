"""Who gets in, the limits, clients that leave, and the command."""

import concurrent.futures
import contextlib
import json
import os
import re
import signal
import socket
import subprocess

import openai
import pytest

from litert_executor.server import limits
from tests import command
from tests.conversations.test_conversation import user
from tests.server.conftest import client_of, sent, serving, was_abandoned
from tests.server.test_openai_client import ASK
from tests.waiting import wait_for

CHAT = "/v1/chat/completions"
ENDLESS = ASK | {"max_tokens": None, "ignore_eos": True}


def answer(*request, **headers):
    with contextlib.closing(sent(*request, **headers)) as connection:
        response = connection.getresponse()
        content = response.read()
    if response.status >= 400 and request[1] != "OPTIONS":
        assert json.loads(content)["error"].keys() == {"message", "type", "param", "code"}
    return response


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status"),
    [
        ("GET", "/health", None, {}, 200),
        ("GET", "/health", None, {"Host": "LOCALHOST:1"}, 200),
        ("GET", "/health", None, {"Host": "[::1]:1"}, 200),
        ("POST", CHAT, ASK, {"Host": "rebound.example"}, 403),
        ("POST", CHAT, ASK, {"Host": "localhost.rebound.example"}, 403),
        ("POST", CHAT, ASK, {"Origin": "https://other.example"}, 403),
        ("POST", CHAT, ASK, {"Origin": "http://localhost:3000"}, 403),
        ("POST", CHAT, ASK, {"Origin": "null"}, 403),
        ("GET", "/v1/models", None, {"Sec_Fetch_Site": "cross-site"}, 403),
        ("GET", "/v1/nothing", None, {}, 404),
        ("GET", CHAT, None, {}, 405),
        ("POST", CHAT, b"{", {}, 400),
        ("POST", CHAT, b"[]", {}, 400),
        ("POST", CHAT, b"\xff", {}, 400),
        ("POST", CHAT, b"[" * 100_000, {}, 400),
        ("POST", CHAT, ASK | {"messages": [user("\ud800")], "\ud800": 1}, {}, 400),
        ("POST", CHAT, None, {"Content_Length": str(limits.MAX_BODY_BYTES + 1)}, 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_status_and_shape_of_the_answer(address, method, path, body, headers, status):
    assert answer(address, method, path, body, **headers).status == status


def test_body_without_a_length_is_limited_too(address, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 100)
    assert answer(address, "POST", CHAT, iter([b" " * 60] * 2)).status == 413


def test_key_host_names_and_origins_can_be_given(served):
    origin = "http://localhost:3000"
    with serving(served, "sesame", ["box.example"], [origin]) as address:
        assert client_of(address, "sesame").models.list().data
        for wrong in ("sesam", "sesame2"):
            with pytest.raises(openai.AuthenticationError):
                client_of(address, wrong).models.list()
        statuses = [answer(address, "GET", path, Host="box.example").status for path in ("/health", "/v1/models")]
        preflight = answer(address, "OPTIONS", CHAT, Origin=origin, Access_Control_Request_Method="POST")
        refused = answer(address, "POST", CHAT, ASK, Origin=f"{origin}1", Authorization="Bearer sesame")
    assert [*statuses, refused.status, preflight.getheader("Access-Control-Allow-Origin")] == [200, 401, 403, origin]


@pytest.mark.parametrize("streams", [False, True])
def test_client_that_leaves_cancels_its_request_whether_it_runs_or_waits(address, client, held, streams):
    connections = []
    for count in (1, 2):
        connections.append(sent(address, "POST", CHAT, ENDLESS | {"stream": streams}))
        wait_for(lambda count=count: len(held.requests) == count and held.stepped)
    for connection in connections:
        connection.close()
    wait_for(lambda: all(map(was_abandoned, held.requests)))
    held.go_on.set()
    assert client.chat.completions.create(**ASK).choices[0].finish_reason == "length"
    assert [held.stepped.count(request) for request in held.requests[:2]] == [1, 0]


def test_full_queue_is_refused_at_once_and_has_room_again_later(served, held, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_CHOICES", 3)
    with serving(served) as address:
        connections = [sent(address, "POST", CHAT, ASK) for _ in range(3)]
        wait_for(lambda: len(held.requests) == 3)
        refusal = answer(address, "POST", CHAT, ASK)
        assert (refusal.status, refusal.getheader("Retry-After"), answer(address, "GET", "/health").status) == (
            429,
            "1",
            200,
        )
        held.go_on.set()
        assert [connection.getresponse().status for connection in connections] == [200] * 3
        assert answer(address, "POST", CHAT, ASK).status == 200


def test_16_clients_get_the_answers_that_each_would_get_alone(client, served):
    def ask(number):
        asked = ASK | {"messages": [user(f"question {number}")], "stream": True}
        with client.chat.completions.create(**asked) as stream:
            return (
                "".join(chunk.choices[0].delta.content or "" for chunk in stream) if number % 4 else next(stream) and ""
            )

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        texts = list(pool.map(ask, range(16)))
    alone = [served.generate(f"question {number}", max_tokens=20).content for number in range(16)]
    assert texts == [text * bool(number % 4) for number, text in enumerate(alone)]


def test_command_takes_its_key_from_the_environment_and_finishes_its_requests_on_sigterm(chatty_model):
    arguments, environment = ["serve", chatty_model.bundle, "--port", "0"], {"LITERT_EXECUTOR_API_KEY": "sesame"}
    with subprocess.Popen(
        [*command.COMMAND, *arguments], stderr=subprocess.PIPE, env=os.environ | environment
    ) as server:
        try:
            port = re.fullmatch(rb"Serving chatty at http://127.0.0.1:(\d+)/v1\n", server.stderr.readline())[1]
            address = "127.0.0.1", int(port)
            assert answer(address, "GET", "/v1/models").status == 401
            stream = client_of(address, "sesame").chat.completions.create(
                **ASK | {"max_tokens": 400}, stream=True, extra_body={"ignore_eos": True}
            )
            next(stream)
            server.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            assert (server.wait(60), server.stderr.read()) == (0, b"")
        finally:
            server.kill()


def test_command_refuses_bad_settings_before_it_loads_the_model():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in command.refusal(
            "serve", "no.litertlm", "--port", taken.getsockname()[1]
        )
    assert "not empty" in command.refusal("serve", "no.litertlm", "--api-key", "")
    assert "a scheme and a host" in command.refusal("serve", "no.litertlm", "--allow-origin", "*")
