import json
import re
import signal
import subprocess

import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.command import COMMAND, refusal, run
from tests.tiny import STORED
from tests.waiting import wait_for


def test_generate_streams_text_to_stdout_and_one_line_of_figures_to_stderr(grouped):
    out, err = run("generate", grouped.bundle, "--max-tokens", 20, "hello")
    assert out == grouped.text(grouped.answer(grouped.chat_tokens("hello"), 20)) + "\n"
    assert re.fullmatch(r"\d+ tokens on the CPU: [\d.]+ tokens per second, [\d.]+ tokens per pass\..*\n", err)


def test_flags_give_what_the_options_give(grouped, llm):
    options = {
        "max_tokens": 30,
        "drafter": "context",
        "width": 4,
        "temperature": 0.9,
        "top_k": 50,
        "top_p": 0.8,
        "seed": 7,
        "min_p": 0.01,
        "repetition_penalty": 1.3,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.2,
    }
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
    stop = llm.generate("-x", raw=True, ignore_eos=True, **options).text.replace("\ufffd", "")[-2]
    expected = llm.generate("-x", raw=True, ignore_eos=True, stop=[stop], **options)
    flags += ["--raw", "--ignore-eos", f"--stop={stop}", "--stop", "never", "--threads", 1, "--json"]
    result = json.loads(run("generate", *flags, "--", grouped.bundle, "-x")[0])
    assert result.pop("stats")["passes_by_width"] == {"4": expected.stats.decode_passes}
    assert result == {name: value for name, value in vars(expected).items() if name != "stats"}
    assert result["finish_reason"] == "stop"


def test_prompt_from_a_windows_file_or_stdin_is_the_clean_prompt(grouped, tmp_path):
    data = "naïve\r\nline\r\n".encode("utf-16")
    (tmp_path / "p.txt").write_bytes(data)
    for source in (["--prompt-file", tmp_path / "p.txt"], ["-"]):
        out, _ = run("generate", grouped.bundle, *source, "--max-tokens", 1, "--json", stdin=data)
        assert json.loads(out)["prompt_tokens"] == grouped.chat_tokens("naïve\nline")


def test_reader_that_leaves_early_causes_no_traceback(grouped):
    command = [*COMMAND, "generate", grouped.bundle, "hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a command"),
        (["chant"], "no command 'chant'"),
        (["generate", "BUNDLE"], "exactly one prompt"),
        (["generate", "BUNDLE", "a", "--prompt-file", "b"], "exactly one prompt"),
        (["generate", "BUNDLE", "-"], "empty"),
        (["generate", "BUNDLE", "--prompt-file", "missing.txt"], "missing.txt cannot be read"),
        (["generate", "BUNDLE", "x" * 200], "context holds 128"),
        (["generate", "BUNDLE", "a", "--accelerator", "npu"], "not compiled for an NPU"),
        (["generate", "CHECKPOINT", "a", "--top-p", "2"], "top_p must be"),
        (["generate", "/no/such/folder", "a"], "does not exist"),
        (["inspect", "CHECKPOINT"], "not a file"),
        (["inspect", "BUNDLE", "--extract", "BUNDLE"], "cannot be written"),
        (["bench", "BUNDLE", "--limit", "0"], "--limit must be"),
        (["bench", "BUNDLE", "--plot", "a.gif"], "in one of .png"),
        (["bench", "BUNDLE", "--plot", "/no/such/a.png"], "cannot be written"),
        (["bench", "BUNDLE", "--drafter", "mtp", "--lookahead-w", "2"], "is for the drafter 'lookahead'"),
        (["generate", "BUNDLE", "a", "--json", "--show-drafts"], "not allowed with"),
        (["generate", "BUNDLE", "a", "--logprobs", "2"], "Add --json"),
        (["generate", "BUNDLE", "a", "--logit-bias", "5"], "not a token id and a number"),
        (["generate", "BUNDLE", "a", "--json-schema", "missing.json"], "cannot be read"),
        (["chat", "BUNDLE", "--restore", "BUNDLE"], "not a saved conversation"),
        (["chat", "BUNDLE", "--save", "/no/such/file"], "cannot be written"),
        (["bench", "BUNDLE"], "cannot be run"),
    ],
)
def test_user_error_exits_2_with_its_cause(grouped, arguments, cause):
    paths = {"BUNDLE": grouped.bundle, "CHECKPOINT": grouped.checkpoint}
    assert cause in refusal(*(paths.get(argument, argument) for argument in arguments))


def test_inspect_reports_what_litert_finds_in_the_extracted_graphs(grouped, tmp_path):
    report = json.loads(run("inspect", grouped.bundle, "--json", "--extract", tmp_path / "graphs")[0])
    shapes = {name: report[name] for name in ("quantize", "context", "cache_sizes", "prefill_lengths", "widths")}
    assert list(shapes.values()) == ["none", 128, [24, 48, 128], [8, 16], [1, 4, 8, 16]]
    graphs = list((tmp_path / "graphs").iterdir())
    assert len(graphs) == 6
    for graph in graphs:
        interpreter = Interpreter(model_path=str(graph))
        signatures = report["sections"][graph.stem]["signatures"]
        assert signatures.keys() == interpreter.get_signature_list().keys()
        for name, ports in signatures.items():
            found = interpreter.get_signature_runner(name).get_input_details()
            assert {p: t["shape"] for p, t in ports["inputs"].items()} == {
                p: list(t["shape"]) for p, t in found.items()
            }
    assert re.search(r"verify_16_ctx48 +16 rows +48 slots", run("inspect", grouped.bundle)[0])


def test_inspect_says_when_litert_lm_would_misread_the_bundle(grouped):
    assert json.loads(run("inspect", grouped.bundle, "--json")[0])["runs_in_stock"]
    out, _ = run("inspect", STORED / "format_1.litertlm")
    assert re.search(r"runs in LiteRT-LM +False\nwhy not .*multiple of 64, not 48", out)


def test_bench_reports_each_drafter_by_category(grouped, llm, tmp_path):
    rows = [("a", "one"), ("b", "two"), ("a", "three"), ("a", "four")]
    (tmp_path / "p").write_text("".join(json.dumps({"category": c, "turns": [t]}) + "\n" for c, t in rows))
    flags = ["--prompts", tmp_path / "p", "--limit", 2, "--max-tokens", 60, "--ignore-eos", "--width", 4]
    report = json.loads(run("bench", grouped.bundle, *flags, "--json")[0])
    assert {name: figures["auto"]["prompts"] for name, figures in report["categories"].items()} == {"a": 2, "b": 1}
    assert report["overall"]["none"]["tokens_per_pass"] == 1
    passes = llm.generate("two", max_tokens=60, ignore_eos=True, width=4, drafter="context").stats.decode_passes
    assert report["categories"]["b"]["context"]["tokens_per_pass"] == 59 / passes
    table, _ = run("bench", grouped.bundle, *flags, "--drafter", "context")
    overall = [line.split()[1] for line in table.splitlines() if line.startswith("overall")]
    assert overall == ["none", "context", "context"]


def test_bench_reports_acceptance_and_draws_it(grouped, llm, tmp_path):
    (tmp_path / "p").write_text('{"category": "$5 or $6_", "prompt": "two"}')
    flags = ["--prompts", tmp_path / "p", "--max-tokens", 60, "--ignore-eos", "--width", 16, "--lookahead-n", 5]
    report = json.loads(run("bench", grouped.bundle, *flags, "--json", "--plot", tmp_path / "a.svg")[0])
    for drafter, options in (("auto", {"isolated": True}), ("lookahead", {"lookahead_n": 5})):
        stats = llm.generate("two", max_tokens=60, ignore_eos=True, width=16, drafter=drafter, **options).stats
        for name in ("acceptance_by_depth", "acceptance_by_drafter"):
            assert report["overall"][drafter][name] == {
                str(key): {**vars(one), "share": one.accepted / one.proposed}
                for key, one in getattr(stats, name).items()
            }
    picture = (tmp_path / "a.svg").read_text()
    assert all(
        label in picture for label in ("$5 or $6_", "lookahead", "tokens per second", "tokens per pass", "depth")
    )


def test_show_drafts_colours_the_text_and_changes_nothing_else(grouped):
    flags = ["hello", "--max-tokens", 80, "--ignore-eos", "--width", 4, "--drafter", "mtp"]
    out, err = run("generate", grouped.bundle, *flags, "--show-drafts")
    assert re.sub(r"\x1b\[\d+m", "", out) == run("generate", grouped.bundle, *flags)[0]
    assert "\x1b[32m" in out and "Drafted by \x1b[32mmtp" in err


def test_summary_of_one_token_gives_no_speed(grouped):
    assert run("generate", grouped.bundle, "hello", "--max-tokens", 1)[1].startswith("1 token on the CPU. First token")


@pytest.mark.parametrize("closing", [">&-", "2>&-"])
def test_closed_output_is_no_failure(grouped, closing):
    command = [
        "sh",
        "-c",
        f'exec "$@" {closing}',
        "sh",
        *COMMAND,
        "generate",
        grouped.bundle,
        "hi",
        "--max-tokens",
        "9",
    ]
    done = subprocess.run(command, capture_output=True)
    text = grouped.text(grouped.answer(grouped.chat_tokens("hi"), 9)) + "\n"
    assert (done.returncode, done.stdout.decode()) == (0, "" if closing == ">&-" else text)


def test_bench_of_no_drafter_alone_keeps_to_the_width(grouped, tmp_path):
    (tmp_path / "p").write_text('{"turns": ["a"]}')
    assert "width is 5" in refusal("bench", grouped.bundle, "--prompts", tmp_path / "p", "--drafter=none", "--width=5")


def test_schema_file_bias_and_logprobs_are_flags(grouped, llm, tmp_path):
    (tmp_path / "s.json").write_bytes('{\r\n"enum": ["é", 7]}'.encode("utf-16"))
    first = grouped.tokenizer.convert_tokens_to_ids('"')
    flags = ["--json-schema", tmp_path / "s.json", "--logit-bias", f"{first}=100", "--logprobs", 2, "--json"]
    result = json.loads(run("generate", grouped.bundle, "a", *flags)[0])
    assert (json.loads(result["text"]), [len(one["top"]) for one in result["logprobs"]]) == ("é", [2] * 4)


@pytest.mark.parametrize("command", [["generate", "a"], ["chat"], ["serve", "--port", "0"], ["bench"]], ids=str)
@pytest.mark.parametrize(("flag", "value"), [("context", "-5"), ("quantize", "int3")])
def test_context_and_quantize_reach_the_loader(grouped, command, flag, value):
    err = refusal(command[0], grouped.checkpoint, *command[1:], f"--{flag}={value}")
    assert flag in err and value in err and "unrecognized" not in err


def heeding_ctrl_c():
    """A shell's background job, as the tests may be, passes it on as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("has_work", [False, True])
def test_ctrl_c_in_train_drafter_says_what_is_kept(grouped, tmp_path, has_work):
    work = tmp_path / "head.training"
    arguments = [*COMMAND, "train-drafter", grouped.checkpoint, "-o", tmp_path / "head"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=heeding_ctrl_c) as training:
        wait_for((work / "inputs.json").exists)
        if has_work:
            (work / "text.safetensors").touch()
        training.send_signal(signal.SIGINT)
        _, err = training.communicate(timeout=60)
    assert (training.returncode, work.exists()) == (130, has_work)
    assert (f"is kept in {work}" if has_work else "No work is kept") in err
