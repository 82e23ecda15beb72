"""`train-drafter --from` with an app's own traffic."""

import json
import re
from unittest import mock

import pytest

import litert_executor as lx
from converters.training.corpus import Corpus, read_text
from converters.training.generation import DataGenerator
from converters.training.scripts import Scripts
from converters.training.teacher import Teacher
from converters.training.traffic import Answer, read_sources
from converters.training.transcripts import Traffic
from drafters.head_file import HeadFile
from tests import heads
from tests.command import refusal, run

PROMPTS = [f"order {number}" + "!" * number for number in range(16)]


@pytest.fixture(scope="module")
def traffic(grouped, llm, tmp_path_factory):
    """A folder with the answers of a batch and two saved conversations, and the replies in the second."""
    folder = tmp_path_factory.mktemp("traffic")
    (folder / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS))
    flags = ["--batch", "prompts.jsonl", "-o", "answers.jsonl", "--max-tokens", 20, "--ignore-eos"]
    run("generate", grouped.bundle, *flags, cwd=folder)
    (folder / "chats").mkdir()
    (folder / "chats" / ".DS_Store").touch()
    for name in ("a", "b"):
        with llm.conversation() as chat:
            replies = [chat.send(text, max_tokens=6, regex="[a-z]{6}").text for text in (name, "more")]
            chat.save(folder / "chats" / name)
    return folder, replies


@pytest.fixture(scope="module")
def scripts(grouped):
    return Scripts(heads.opened(grouped.checkpoint))


def transcripts(names, scripts, max_length=256, reports=None):
    _, recordings = read_sources(list(map(str, names)), names[0].with_name("head"))
    return Traffic.of(recordings, scripts, max_length, reports)


def test_saved_conversation_is_read_as_its_template_writes_it_with_its_replies_marked(grouped, scripts, traffic):
    folder, replies = traffic
    (text,) = transcripts([folder / "chats" / "b"], scripts).training
    turns = zip(["user", "assistant"] * 2, ["b", replies[0], "more", replies[1]], strict=True)
    whole = grouped.chat_tokens([{"role": role, "content": content} for role, content in turns])
    assert list(text.tokens) == whole[: len(text.tokens)]
    assert grouped.text([token for token, is_answer in zip(*text, strict=True) if is_answer]) == "".join(replies)


def test_teacher_reads_each_text_once_and_no_held_out_prompt_is_answered_again(grouped, scripts, traffic, tmp_path):
    folder, _ = traffic
    texts = transcripts([folder / "answers.jsonl", folder / "chats", folder / "answers.jsonl"], scripts)
    assert (len(texts.training), len(texts.held_out)) == (16, 2)
    checkpoint = heads.opened(grouped.checkpoint)
    teacher = Teacher(checkpoint, scripts.calibration_tokens()[:64], heads.CPU)
    prompts = texts.prompts(128)
    corpus = Corpus(tmp_path)

    def stop_after_the_traffic(seconds, tokens):
        if corpus.traffic_texts == 18:
            raise KeyboardInterrupt

    generator = DataGenerator(teacher, scripts, prompts, heads.whole_layers(checkpoint), 256, traffic=texts)
    with pytest.raises(KeyboardInterrupt):
        generator.fill(corpus, 600, stop_after_the_traffic, None)
    resumed = Corpus(tmp_path)
    for entries, expected in ((resumed.training, texts.training), (resumed.held_out_traffic, texts.held_out)):
        found = [read_text(entry, heads.CPU) for entry in entries]
        answers = [text.tokens[text.in_answer].tolist() for text in found]
        assert sorted(answers) == sorted(
            [token for token, is_in in zip(*one, strict=True) if is_in] for one in expected
        )
    assert not any(list(text.tokens[: len(prompt)]) == prompt for text in texts.held_out for prompt in prompts)


def test_head_learns_from_traffic_and_the_command_says_what_it_gained(grouped, traffic, tmp_path):
    folder, _ = traffic
    sources = ["--from", folder / "answers.jsonl", "--from", grouped.head, "--from", folder / "chats"]
    _, err = run(
        "train-drafter", grouped.checkpoint, *sources, "-o", tmp_path / "head", "--minutes", 0.1, "--threads", 1
    )
    assert re.search(r"held-out texts of your traffic.*makes \d\.\d\d tokens a pass, .* \d\.\d\d", err)
    learned, start = HeadFile.read(tmp_path / "head"), HeadFile.read(grouped.head)
    assert learned.sizes == start.sizes and learned.own_fingerprint != start.own_fingerprint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_answers_that_an_editor_has_saved_again_are_the_same(scripts, traffic, tmp_path, encoding):
    original = traffic[0] / "answers.jsonl"
    (tmp_path / "answers.txt").write_text(original.read_text() + "\n", encoding, newline="\r\n")
    assert transcripts([tmp_path / "answers.txt"], scripts) == transcripts([original], scripts)


def test_text_beyond_the_limit_is_cut_with_a_warning_and_other_tokens_are_refused(scripts, traffic):
    reports = mock.Mock()
    texts = transcripts([traffic[0] / "answers.jsonl"], scripts, 40, reports)
    assert max(len(text.tokens) for text in texts.training) == 40 and "are cut" in str(reports.send.call_args)
    with pytest.raises(lx.Error, match="no answer within their first 8 tokens"):
        transcripts([traffic[0] / "answers.jsonl"], scripts, 8, reports)
    _, ours = read_sources([str(traffic[0] / "answers.jsonl")], traffic[0] / "head")
    for tokens in ([9000], [50, 51]):
        with pytest.raises(lx.Error, match="tokens on line 1 of other are not this model's"):
            Traffic.of([*ours, Answer("other", 1, [5], tokens, "Hello")], scripts, 256, reports)


def test_all_answers_to_a_prompt_are_held_out_or_none(scripts):
    answers = [Answer("file", 1, [prompt], [answer], "") for prompt in range(16) for answer in range(5)]
    texts = Traffic.of(answers, scripts, 256, None)
    held_out = {text.tokens[0] for text in texts.held_out}
    assert (len(held_out), len(texts.held_out)) == (2, 10)
    assert held_out.isdisjoint(prompt[0] for prompt in texts.prompts(128))


def test_head_that_traffic_might_leave_worse_is_not_replaced(grouped, traffic):
    with pytest.raises(lx.Error, match="an input"):
        read_sources([str(grouped.head), str(traffic[0] / "answers.jsonl")], grouped.head)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--from", "prompts.jsonl"], "Line 1 of prompts.jsonl is no answer, which has prompt_tokens, tokens and"),
        (["--from", "."], "is not a saved conversation"),
        (["--from", "answers.jsonl", "-o", "answers.jsonl"], "an input"),
        (["--from", "HuggingFaceTB/SmolLM3-3B", "--from", "ibm-granite/granite-4.0-350m"], "names 2 heads"),
        (["--threads", "0"], "threads must be"),
    ],
)
def test_bad_source_is_refused_and_leaves_nothing(grouped, traffic, flags, cause):
    folder, _ = traffic
    assert cause in refusal("train-drafter", grouped.checkpoint, "-o", "head", *flags, cwd=folder)
    assert sorted(path.name for path in folder.iterdir()) == ["answers.jsonl", "chats", "prompts.jsonl"]
