"""Bundles by their hub name. The hub is a server of our own, on loopback."""

import http.server
import json
import os
import re
import threading

import pytest

import litert_executor as lx
from tests import command
from tests.tiny import STORED

BUNDLE = STORED / "format_1.litertlm"
COMMIT = "1" * 40
REPOSITORIES = {
    "one": ["README.md", "config.json", "model.litertlm"],
    "several": ["a.litertlm", "int4/b.litertlm"],
    "both": ["config.json", "model.safetensors", "model.litertlm"],
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        listing = re.fullmatch(r"/api/models/owner/(\w+)(/revision/\w+)?(\?.*)?", self.path)
        file = re.fullmatch(r"/owner/(\w+)/resolve/\w+/(.*)", self.path)
        self.server.paths.append(self.path)
        request = listing or file
        files = request and REPOSITORIES.get(request[1])
        if not files:
            return self.answer(404, b"", "RepoNotFound")
        if listing:
            siblings = [{"rfilename": name} for name in files]
            return self.answer(200, json.dumps({"id": "owner/any", "sha": COMMIT, "siblings": siblings}).encode())
        return self.answer(200, BUNDLE.read_bytes()) if file[2] in files else self.answer(404, b"", "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body, error=""):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "ETag": '"abc"',
            "X-Repo-Commit": COMMIT,
            "X-Error-Code": error,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        plain = {key: value for key, value in os.environ.items() if not key.upper().startswith(("HF_", "HUGGING"))}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        server.paths, server.environment = [], plain | own | {"no_proxy": "*", "NO_PROXY": "*"}
        yield server
        server.shutdown()


def generate(hub, name, status=0, **variables):
    return command.run(
        "generate", name, "ab", "--max-tokens", 6, "--json", env=hub.environment | variables, status=status
    )


@pytest.mark.parametrize("name", ["owner/one", "owner/several/int4/b.litertlm"])
def test_bundle_is_found_by_name_and_then_also_offline(hub, name):
    with lx.load(BUNDLE) as llm:
        expected = llm.generate("ab", max_tokens=6).tokens
    for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert json.loads(generate(hub, name, **variables)[0])["tokens"] == expected


def test_several_bundles_are_listed_and_none_is_fetched(hub):
    assert "\n  owner/several/a.litertlm\n  owner/several/int4/b.litertlm" in generate(hub, "owner/several", 2)[1]
    assert not [path for path in hub.paths if "resolve" in path]


def test_missing_file_and_missing_repository_are_told_apart(hub):
    assert "has no such file" in generate(hub, "owner/several/c.litertlm", 2)[1]
    assert "no repository of that name" in generate(hub, "owner/none/c.litertlm", 2)[1]


def test_repository_that_is_also_a_checkpoint_stays_a_checkpoint(hub):
    assert "config.json" in generate(hub, "owner/both", 2)[1]
    assert not [path for path in hub.paths if path.endswith(".litertlm")]


def test_bundle_on_the_hub_takes_a_revision_and_no_quantization(hub, monkeypatch):
    for name in os.environ.keys() - hub.environment.keys():
        monkeypatch.delenv(name)
    for name, value in hub.environment.items():
        monkeypatch.setenv(name, value)
    script = """
import litert_executor as lx
lx.load("owner/one", revision="v2")
try:
    lx.load("owner/several/a.litertlm", quantize="int4")
except lx.OptionError as error:
    print(error.option)
"""
    assert "quantize" in command.python(script)
    assert next(path for path in hub.paths if "resolve" in path) == "/owner/one/resolve/v2/model.litertlm"
