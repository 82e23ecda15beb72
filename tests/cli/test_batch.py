"""`generate --batch`."""

import fcntl
import json
import re
import shutil
import signal
import subprocess

import pytest

import litert_executor as lx
from litert_executor.cli.main import main
from litert_executor.sampling.sampler import Sampler
from tests.command import COMMAND, run
from tests.waiting import wait_for

ROWS = [
    {"id": "a", "prompt": "hello"},
    {"messages": [{"role": "user", "content": "naïve\u2028line"}]},
    {"id": {"row": 3}, "prompt": "three", "messages": None},
    {"prompt": "hello"},
]
FLAGS = ["--max-tokens", "8", "--threads", "1"]
GOOD = '{"prompt": "a"}'


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def answers_in(path):
    """Without their stats, which hold timings."""
    return [json.loads(line) | {"stats": None} for line in path.read_text().splitlines()]


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(json_lines(ROWS), encoding="utf-8")
    return path


@pytest.fixture
def output(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def batch(grouped, prompts, output, capsys):
    """Runs the command in this process, which is much faster than a new one, and returns its stderr."""

    def run_batch(*flags, model=grouped.bundle, status=0):
        assert main(list(map(str, ["generate", model, "--batch", prompts, "-o", output, *FLAGS, *flags]))) == status
        out, err = capsys.readouterr()
        assert out == ""
        return err

    return run_batch


def test_answers_are_those_of_transformers_in_order_with_their_ids(grouped, batch, output):
    assert "4/4" in batch()
    answers = answers_in(output)
    texts = ["hello", "naïve\u2028line", "three", "hello"]
    assert [answer["tokens"] for answer in answers] == [grouped.answer(grouped.chat_tokens(text), 8) for text in texts]
    assert [answer.get("id", "none") for answer in answers] == ["a", "none", {"row": 3}, "none"]


def test_answer_is_the_object_that_json_prints_with_the_same_flags(grouped, batch, output):
    flags = ["--temperature", 0.9, "--seed", 3, "--logprobs", 2, "--regex", "[a-z]{3,}"]
    batch(*flags)
    alone = json.loads(run("generate", grouped.bundle, "hello", *FLAGS, *flags, "--json")[0])
    assert answers_in(output)[3] == alone | {"stats": None}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_file_with_blank_lines_gives_the_same_answers(batch, prompts, output, encoding):
    batch()
    expected = answers_in(output)
    output.unlink()
    prompts.write_bytes(json_lines(ROWS).replace("\n", "\r\n\r\n").rstrip().encode(encoding))
    batch()
    assert answers_in(output) == expected


def test_prompts_may_come_from_a_pipe(grouped, output):
    run("generate", grouped.bundle, "--batch", "-", "-o", output, *FLAGS, stdin=json_lines(ROWS).encode())
    assert len(answers_in(output)) == len(ROWS)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a",}', "not JSON"),
        ('["a"]', "not a JSON object"),
        ('{"prompt": "a", "max_tokens": 3}', "unknown key 'max_tokens'"),
        ('{"id": 1}', "exactly one of"),
        ('{"prompt": "a", "messages": []}', "exactly one of"),
        ('{"prompt": 7}', "not a string"),
        ('{"prompt": ""}', "empty"),
        ('{"messages": []}', "empty"),
        ('{"messages": "a"}', "in a list"),
        ('{"messages": [{"role": "user"}]}', "needs a role and text"),
        ('{"messages": [{"role": "User", "content": "a"}]}', "Write it as 'user'"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"prompt": "a", "id": NaN}', "NaN"),
        ('{"prompt": "caf\xe9"}', "UTF-8"),
    ],
)
def test_bad_line_is_named_before_the_model_loads(batch, prompts, output, line, cause):
    prompts.write_bytes(f"{GOOD}\n\n{line}\n".encode("latin-1"))
    err = batch(model="missing.litertlm", status=2)
    assert f"Line 3 of {prompts}" in err
    assert cause in err
    assert not output.exists()


def test_raw_with_messages_is_named_before_the_model_loads(batch):
    assert "Line 2" in batch("--raw", model="missing.litertlm", status=2)


def test_prompt_that_does_not_fit_is_named_before_any_answer(batch, prompts, output):
    prompts.write_text(json_lines([{"prompt": "a"}] * 40 + [{"prompt": "x" * 200}]))
    err = batch(status=2)
    assert "Line 41" in err
    assert "context holds 128" in err
    assert not output.exists()


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--width", 999], "width is 999"), (["--logit-bias", "999999=1"], "logit_bias holds")]
)
def test_flag_that_the_model_cannot_take_is_not_blamed_on_a_line(batch, output, flags, cause):
    assert f"error: {cause}" in batch(*flags, status=2)
    assert not output.exists()


def test_prompt_that_fails_later_is_named_and_the_earlier_answers_stay(grouped, batch, output, monkeypatch):
    draw = Sampler.draw

    def draw_or_fail(sampler, logits, position):
        if position >= len(grouped.chat_tokens(ROWS[1]["messages"][0]["content"])):
            raise lx.Error("The logits are not finite.")
        return draw(sampler, logits, position)

    monkeypatch.setattr(Sampler, "draw", draw_or_fail)
    assert re.search("Line 2 of .* not finite", batch("--max-tokens", 2, status=2))
    assert [answer["id"] for answer in answers_in(output)] == ["a"]


def test_file_cut_anywhere_is_resumed_and_keeps_its_whole_lines(batch, output):
    batch()
    whole = output.read_bytes()
    expected = answers_in(output)
    first_end = whole.index(b"\n") + 1
    for size in (0, 3, 40, first_end - 1, first_end, first_end + 1, first_end + 60, len(whole) - 2, len(whole)):
        output.write_bytes(whole[:size])
        batch()
        assert answers_in(output) == expected
        assert output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])  # with their timings


def test_killed_run_resumes_to_the_answers_of_an_unbroken_one(grouped, batch, prompts, output):
    prompts.write_text(json_lines({"id": number, "prompt": str(number)} for number in range(200)))
    flags = ["--max-tokens", "30", "--ignore-eos", "--temperature", "1", "--seed", "5"]
    command = [*COMMAND, "generate", grouped.bundle, "--batch", prompts, "-o", output, *FLAGS, *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: output.exists() and b"\n" in output.read_bytes())
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Resuming" in batch(*flags)
    resumed = answers_in(output)
    output.unlink()
    batch(*flags)
    assert resumed == answers_in(output)
    assert [answer["id"] for answer in resumed] == list(range(200))


def test_added_prompts_are_answered_even_by_a_moved_copy_of_the_model(grouped, batch, prompts, output, tmp_path):
    batch()
    before = output.read_bytes()
    prompts.write_text(json_lines([*ROWS, {"prompt": "five"}]), encoding="utf-8")
    assert "Wrote 1 answer " in batch(model=shutil.copy(grouped.bundle, tmp_path / "moved.litertlm"))
    assert output.read_bytes().startswith(before)


@pytest.mark.parametrize(
    ("rows", "flags", "model", "cause"),
    [
        ([ROWS[0], {"prompt": "other"}, *ROWS[2:]], [], "grouped", "line 2 does not answer line 2"),
        ([ROWS[0] | {"id": "b"}, *ROWS[1:]], [], "grouped", "another prompt"),
        (ROWS[:2], [], "grouped", "line 3 is an answer to a prompt that"),
        (ROWS, ["--max-tokens", 9], "grouped", "other options"),
        (ROWS, ["--context", 64], "grouped", "another model, context"),
        (ROWS, [], "int8", "another model"),
    ],
)
def test_file_of_another_run_is_refused_and_kept(converted, batch, prompts, output, rows, flags, model, cause):
    batch()
    unfinished = output.read_bytes()[:-30]
    output.write_bytes(unfinished)
    prompts.write_text(json_lines(rows), encoding="utf-8")
    assert cause in batch(*flags, model=converted[model].bundle, status=2)
    assert output.read_bytes() == unfinished


@pytest.mark.parametrize("content", [b"notes", b"\n", b"\xff\0", b'{"id": "a", "text": "mine"}', b'{"stats": 1}\n'])
def test_file_of_the_users_is_refused_before_the_model_loads_and_kept(batch, output, content):
    output.write_bytes(content)
    assert "not an answer that --batch wrote" in batch(model="missing.litertlm", status=2)
    assert output.read_bytes() == content


def test_output_that_is_the_input_by_another_name_is_refused(batch, prompts, output):
    output.symlink_to(prompts)
    assert "which is an input" in batch(status=2)
    assert prompts.read_text(encoding="utf-8") == json_lines(ROWS)


def test_second_run_on_one_file_is_refused(batch, output):
    with output.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another run is writing" in batch(status=2)
    assert output.read_bytes() == b""


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch", "p"], "-o answers.jsonl"),
        (["--batch", "p", "-o", "-"], "-o answers.jsonl"),
        (["--batch", "p", "-o", "."], "not a file"),
        (["--batch", "p", "-o", "a"], "p cannot be read"),
        (["--batch", "p", "-o", "a", "--show-drafts"], "Leave one of them out"),
        (["--batch", "p", "-o", "a", "hello"], "exactly one prompt"),
        (["--batch", "p", "-o", "a", "--messages", "m"], "exactly one prompt"),
        (["hello", "-o", "a"], "-o is for the answers of --batch"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert main(["generate", "missing.litertlm", *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
