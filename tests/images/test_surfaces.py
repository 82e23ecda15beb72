"""Images go wherever text goes: the commands, the server and the plugin."""

import base64
import io
import json
import re
import subprocess
import sys

import numpy as np
import openai
import pytest
from ai_edge_litert import schema_py_generated as schema

import litert_executor as lx
from litert_executor import plugin
from tests import command, surgery
from tests.images.models import asking, picture

pytestmark = pytest.mark.slow
PHOTO = picture(90, 50)


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    PHOTO.save(path := tmp_path_factory.mktemp("photos") / "my photo.png")
    return path


@pytest.fixture(scope="module")
def answer(smolvlm):
    return smolvlm.tokenizer.decode(smolvlm.greedy(asking("what?", PHOTO), 6)[1], skip_special_tokens=True)


def test_generate_takes_an_image_alone_and_in_a_batch(smolvlm, photo, answer, tmp_path):
    out, _ = command.run("generate", smolvlm.bundle, "--image", photo, "what?", "--max-tokens", 6, "--json")
    assert json.loads(out)["text"] == answer
    (tmp_path / "in").write_text(json.dumps({"messages": asking("what?", str(photo))}))
    command.run("generate", smolvlm.bundle, "--batch", tmp_path / "in", "-o", tmp_path / "out", "--max-tokens", 6)
    assert json.loads((tmp_path / "out").read_text())["text"] == answer
    assert "cannot be read" in command.refusal("generate", smolvlm.bundle, "--image", tmp_path / "none.png", "a")


def test_batch_is_not_resumed_once_its_image_has_changed(smolvlm, tmp_path):
    (tmp_path / "in").write_text(json.dumps({"messages": asking("what?", str(tmp_path / "a.png"))}))
    batch = ["generate", smolvlm.bundle, "--batch", tmp_path / "in", "-o", tmp_path / "out", "--max-tokens", 1]
    PHOTO.save(tmp_path / "a.png")
    command.run(*batch)
    PHOTO.rotate(180).save(tmp_path / "a.png")
    assert "another prompt" in command.refusal(*batch)


def test_chat_sends_an_image_with_the_next_message_and_needs_no_torch(smolvlm, photo, answer):
    chatting = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "litert_executor",
        "chat",
        smolvlm.bundle,
        "--max-tokens",
        "6",
    ]
    done = subprocess.run(chatting, input=f"/image '{photo}'\nwhat?\n", capture_output=True, text=True, check=True)
    assert done.stdout.strip() == answer.strip() and not re.search(r"\| +torch\b", done.stderr)


def test_server_takes_data_urls_and_nothing_else(smolvlm, photo, answer):
    url = "data:image/png;base64," + base64.b64encode(photo.read_bytes()).decode()
    serving = [*command.COMMAND, "serve", smolvlm.bundle, "--port", "0"]
    with subprocess.Popen(serving, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://[\d.:]+", next(line for line in server.stderr if "Serving" in line))[0]
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", http_client=direct, max_retries=0)

            def chat(part, *later):
                messages = [{"role": "user", "content": [part, {"type": "text", "text": "what?"}]}, *later]
                return client.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=6)

            shown = {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
            assert chat(shown).choices[0].message.content == answer
            second = chat(shown, {"role": "assistant", "content": answer}, {"role": "user", "content": "why?"})
            assert second.usage.prompt_tokens_details.cached_tokens > 60

            content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "what?"}]
            options = {"model": "m", "temperature": 0, "max_output_tokens": 6}
            first = client.responses.create(input=[{"role": "user", "content": content}], **options)
            assert first.output_text == answer
            later = client.responses.create(input="why?", previous_response_id=first.id, **options)
            assert later.output_text == second.choices[0].message.content
            many = [{"role": "user", "content": content}] * 33
            assert client.responses.create(input=many, truncation="auto", **options).usage.input_tokens < 256

            for part, cause in [
                ({"type": "image_url", "image_url": {"url": f"{address}/v1/models"}}, "no data URL"),
                ({"type": "image_url", "image_url": {"url": photo.as_uri()}}, "no data URL"),
                ({"type": "image", "image": str(photo)}, "Only text and image_url"),
                ({"type": "image_url", "image_url": {"url": "data:image/png;base64,a"}}, "not valid base64"),
                ({"type": "image_url", "image_url": {"url": "data:image/png;base64,JVBERg=="}}, "is PDF"),
            ]:
                with pytest.raises(openai.BadRequestError, match=cause):
                    chat(part)
        finally:
            server.kill()


def test_plugin_takes_a_file_or_its_bytes(smolvlm, photo, answer):
    with plugin.Engine(str(smolvlm.bundle), vision_backend=plugin.Backend.CPU()) as engine:
        for image in (plugin.Content.ImageFile(str(photo)), plugin.Content.ImageBytes(photo.read_bytes())):
            with engine.create_conversation(max_output_tokens=6) as chat:
                assert str(chat.send_message(plugin.Contents.of(image, "what?"))) == answer


def test_check_finds_an_encoder_that_has_changed(smolvlm, tmp_path):
    out, _ = command.run("check", smolvlm.bundle, "--record", tmp_path / "golden")
    assert "images" in out

    def scaled(graph):
        surgery.after_output(graph, "mm_embedding", schema.BuiltinOperator.MUL, np.float32([1.02]))

    changed = surgery.changed(smolvlm.bundle, tmp_path, surgery.in_signatures("", scaled, "tf_lite_vision_adapter"))
    checking = [*command.COMMAND, "check", changed, "--golden", tmp_path / "golden"]
    done = subprocess.run(checking, capture_output=True, text=True)
    assert done.returncode == 1 and "differs from transformers' by 0.02" in done.stdout


def test_changing_the_head_keeps_the_encoder(smolvlm, tmp_path, answer):
    PHOTO.save(content := io.BytesIO(), "PNG")
    with lx.load(lx.convert(smolvlm.bundle, tmp_path / "m.litertlm", mtp="none")) as llm:
        assert llm.generate(asking("what?", content.getvalue()), max_tokens=6).text == answer
