"""What a user is told when the hub refuses. The hub is a server of our own, on loopback."""

import http.server
import os
import socket
import threading

import pytest

from tests.command import refusal


@pytest.fixture(scope="module")
def hub():
    """A repository's name is the status and the error code that it answers with."""

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, code = self.path.partition("owner/")[2].partition("/")[0].partition("?")[0].split("-")
            self.send_response(int(status))
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def hub_refusal(port, name, tmp_path, **variables):
    plain = {key: value for key, value in os.environ.items() if not key.upper().startswith(("HF_", "HUGGING"))}
    own = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "no_proxy": "*", "NO_PROXY": "*"}
    return refusal("convert", name, "-o", tmp_path / "m.litertlm", "--revision", "v2", env=plain | own | variables)


@pytest.mark.parametrize(
    ("answer", "token", "cause"),
    [
        ("401-GatedRepo", None, "is gated, and no token is set"),
        ("403-GatedRepo", "hf_a", "your account has not been granted it. Accept its licence"),
        ("401-RepoNotFound", None, "no public repository of that name. Check the name; if it is private"),
        ("401-None", "hf_a", "does not take your token"),
        ("404-RepoNotFound", "hf_a", "no repository of that name that you may see"),
        ("404-RevisionNotFound", None, "has no revision 'v2'"),
        ("404-EntryNotFound", None, "has neither config.json nor adapter_config.json"),
        ("403-None", "hf_a", "forbids owner/403-None"),
    ],
)
def test_each_refusal_has_its_own_message(hub, tmp_path, answer, token, cause):
    assert cause in hub_refusal(hub, f"owner/{answer}", tmp_path, **({"HF_TOKEN": token} if token else {}))


def test_hub_that_cannot_be_reached_is_distinguished_from_offline_mode(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = silent.getsockname()[1]
        assert "the hub cannot be reached" in hub_refusal(port, "owner/model", tmp_path)
        assert "HF_HUB_OFFLINE is set" in hub_refusal(port, "owner/model", tmp_path, HF_HUB_OFFLINE="1")
