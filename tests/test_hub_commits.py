"""A hub name follows its branch, and works from the cache without the hub, which is a server of ours on loopback."""

import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading

import peft
import pytest

import litert_executor as lx
from tests import command, tiny
from tests.tiny import STORED, Converted

REQUEST = re.compile(r"/(?P<api>api/models/)?(?P<name>owner/\w+)(/(?P<verb>\w+)/(?P<revision>\w+))?/?(?P<file>[^?]*).*")


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.heads, self.is_silent, self.closing = {}, {}, False, threading.Event()
        self.blocked = set()  # commits whose files a proxy forbids
        plain = {key: value for key, value in os.environ.items() if not key.upper().startswith(("HF_", "HUGGING"))}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home)}
        self.environment = plain | own | {"no_proxy": "*", "NO_PROXY": "*"}

    def push(self, name, folder):
        self.heads[name] = f"{len(self.commits) + 1:040x}"
        self.commits[self.heads[name]] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def download(self, name, *patterns):
        """As `hf download --include` does."""
        script = (
            "import huggingface_hub, sys; huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:])"
        )
        subprocess.run([sys.executable, "-c", script, name, *patterns], env=self.environment, check=True)

    def generate(self, name, **variables):
        arguments = "generate", name, "hello", "--max-tokens", 6, "--json"
        out, err = command.run(*arguments, env=self.environment | variables)
        return json.loads(out)["tokens"], "exporting the decoder" in err


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, asked = self.server, REQUEST.fullmatch(self.path)
        if hub.is_silent:
            return hub.closing.wait()
        if not asked:
            return self.answer(b"", "", 404)
        commit = asked["revision"] if asked["revision"] in hub.commits else hub.heads[asked["name"]]
        files = hub.commits[commit]
        if self.command == "GET" and not asked["api"] and commit in hub.blocked:
            return self.answer(b"", commit, 403)
        if not asked["api"]:
            return self.answer(files.get(asked["file"], b""), commit, 200 if asked["file"] in files else 404)
        if asked["verb"] == "tree":
            content = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": oid(files[name])} for name in files
            ]
        else:
            content = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(json.dumps(content).encode(), commit)

    do_HEAD = do_GET

    def answer(self, body, commit, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{oid(body)}"')
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", "EntryNotFound" if status == 404 else "")
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


def oid(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, cache):
    with Hub(tmp_path / "hub") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def checkpoint(folder, seed):
    return tiny.save_checkpoint(folder / f"checkpoint{seed}", "grouped", seed)


def first_token(folder):
    model = Converted(folder, None)
    return model.greedy(model.chat_tokens("hello"), 1)[0]


def bundle_tokens(path):
    with lx.load(path) as llm:
        return llm.generate("hello", max_tokens=6).tokens


@pytest.mark.extended
@pytest.mark.parametrize("through_lora", [False, True])
def test_checkpoint_is_converted_again_when_main_has_moved_and_the_hub_answers(hub, tmp_path, through_lora):
    old, new = checkpoint(tmp_path, 0), checkpoint(tmp_path, 1)
    assert first_token(old) != first_token(new)
    name = "owner/model"
    if through_lora:  # a new adapter changes nothing
        adapted = peft.get_peft_model(Converted(old, None).model, peft.LoraConfig(r=2))
        adapted.peft_config["default"].base_model_name_or_path = name
        name = tmp_path / "lora"
        adapted.save_pretrained(name, save_embedding_layers=False)

    def outcome():
        tokens, was_converted = hub.generate(name)
        return tokens[0], was_converted

    hub.push("owner/model", old)
    assert [outcome(), outcome()] == [(first_token(old), True), (first_token(old), False)]
    hub.push("owner/model", new)
    hub.is_silent = True
    assert outcome() == (first_token(old), False)
    hub.is_silent = False
    assert [outcome(), outcome()] == [(first_token(new), True), (first_token(new), False)]


@pytest.mark.parametrize("name", ["owner/model", "owner/model/m.litertlm"])
def test_bundle_follows_main_and_is_found_after_a_download_of_only_itself(hub, grouped, tmp_path, name):
    old, new = STORED / "format_1.litertlm", grouped.bundle
    assert bundle_tokens(old) != bundle_tokens(new)
    folder = tmp_path / "repository"
    folder.mkdir()
    (folder / "README.md").write_text("It is not downloaded.")
    shutil.copy(old, folder / "m.litertlm")
    hub.push("owner/model", folder)
    hub.download("owner/model", "*.litertlm")
    shutil.copy(new, folder / "m.litertlm")
    hub.push("owner/model", folder)

    assert hub.generate(name, HF_HUB_OFFLINE="1")[0] == bundle_tokens(old)
    hub.is_silent = True
    assert hub.generate(name)[0] == bundle_tokens(old)
    hub.is_silent = False
    assert hub.generate(name)[0] == bundle_tokens(new)


@pytest.mark.extended
def test_checkpoint_converts_from_a_partial_download_unless_that_would_change_its_prompts(hub, tmp_path):
    folder = checkpoint(tmp_path, 0)
    (folder / "merges.txt").write_text("It is not downloaded.")
    hub.push("owner/model", folder)
    hub.download("owner/model", "*.json", "*.safetensors")
    offline = hub.environment | {"HF_HUB_OFFLINE": "1"}
    assert "lack its chat_template.jinja" in command.refusal("generate", "owner/model", "hello", env=offline)

    hub.download("owner/model", "*.jinja")
    hub.is_silent = True
    assert hub.generate("owner/model")[0][0] == first_token(folder)


@pytest.mark.parametrize("kind", ["bundle", "checkpoint"])
def test_update_that_cannot_be_fetched_leaves_the_model_that_worked(hub, grouped, tmp_path, kind):
    folder = tiny.save_checkpoint(tmp_path / "model", "grouped") if kind == "checkpoint" else tmp_path / "model"
    folder.mkdir(exist_ok=True)
    changing = folder / "config.json" if kind == "checkpoint" else shutil.copy(grouped.bundle, folder / "m.litertlm")
    hub.push("owner/model", folder)
    tokens, _ = hub.generate("owner/model")
    changing.write_bytes(changing.read_bytes() + b" ")
    hub.push("owner/model", folder)
    hub.blocked.add(hub.heads["owner/model"])
    assert hub.generate("owner/model") == hub.generate("owner/model", HF_HUB_OFFLINE="1") == (tokens, False)
