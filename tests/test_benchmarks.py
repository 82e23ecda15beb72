"""The benchmark tool, on a tiny model, and the tables that it makes."""

import json
import math
import re
import shutil
import sys

import pytest
import safetensors
import torch
import transformers

import litert_executor as lx
from benchmarks import exports, tables
from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.drafting import fit_blend
from benchmarks.harness import Record
from benchmarks.peers import IkLlamaCpp, look_up
from benchmarks.random_models import GEOMETRIES
from litert_executor.speculation.memory import OTHER_TOKEN
from tests import command

DECODING = ("--drafters", "--long-prompt", 100)
RECORDS = tables.read_records(tables.RESULTS)


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_tables_are_those_of_the_records(page):
    text = page.read_text()
    assert "<!-- table: " in text
    assert tables.filled(text, BENCHMARKS, RECORDS) == text, "Run `python -m benchmarks tables`."


def test_every_record_has_a_table_and_names_no_folder():
    manual = "".join(page.read_text() for page in tables.PAGES)
    with_tables = set(re.findall(r"<!-- table: (\S+) -->", manual))
    assert {record.benchmark for record in RECORDS} <= with_tables | {"blend"}
    for path in tables.RESULTS.iterdir():
        assert not re.search(r"""["' ][/~][\w./]""", path.read_text()), path.name


def test_table_has_medians_of_a_peers_best_setting():
    def figures(seconds):
        return {"decode_tokens": 120, "decode_passes": 60, "decode_seconds": seconds}

    seconds = {"llama.cpp: slow": [12, 12, 1], "llama.cpp: fast": [6, 60, 5], "none": [4, 3, 5], "auto": [2, 1, 9]}
    rounds = [{label: figures(times[number]) for label, times in seconds.items()} for number in range(3)]
    prefill = {"llama.cpp: slow": 2, "llama.cpp: fast": 4, "none": 1}  # the best setting differs from decoding's
    prefill = [{label: {"prompt_tokens": 100, "prefill_seconds": seconds} for label, seconds in prefill.items()}]
    bandwidth = [{"litert-executor": {"speed": 60, "bandwidth": 80e9, "turns": 2}}]
    samples = {"rounds": rounds, "prefill": prefill, "bandwidth": bandwidth, "weight_bytes": 1e9}
    record = Record("decoding", "Toy-1B", "9.0", "an abacus", settings={"long_prompt": 100}, samples=samples)
    page = "<!-- table: decoding -->\nstale\n<!-- end -->\n<!-- table: headlines -->\n<!-- end -->"
    text = tables.filled(page, BENCHMARKS, [record])
    assert "stale" not in text
    assert '| Decoding, `"none"` | 30.0 | 20.0 | 1.50× | 2.00 | 75% of 40 GB/s |' in text
    assert '| Decoding, `"auto"` | 60.0 | 20.0 | 3.00× | 2.00 |  |' in text
    assert "| Prefill of 100 | 100 | 50.0 | 2.00× |  |  |" in text
    assert "Toy-1B: measured by release 9.0 on an abacus." in text
    assert "60 tokens/s: 3.0× as fast as llama.cpp, 2.0× as without drafts" in text


@pytest.fixture
def measure(converted, tmp_path):
    """Runs a benchmark on a tiny model with short prompts, and returns its record."""
    prompts = tmp_path / "questions.jsonl"
    prompts.write_text("\n".join(json.dumps({"category": "qa", "turns": [text]}) for text in ("Why?", "How?", "Who?")))

    def run(name, *flags, model="chatty"):
        shared = ["--model", "tiny", "--bundle", converted[model].bundle, "--threads", 1]
        shared += ["--peers"] if "peers" in BENCHMARKS[name].flags else []
        shared += ["--prompts", prompts, "--count", 3, "--max-tokens", 6, "--folder", tmp_path, "--results", tmp_path]
        main([name, *map(str, [*shared, *flags])])
        return json.loads((tmp_path / f"{name}-tiny.json").read_text())

    return run


def test_more_rounds_add_to_a_run_unless_it_is_measured_again(measure, tmp_path):
    first = measure("decoding", *DECODING, "--rounds", 1)["samples"]["rounds"]
    record = measure("decoding", *DECODING, "--rounds", 2)
    kept, added = record["samples"]["rounds"]
    assert [kept] == first
    assert added["none"]["seconds"] != kept["none"]["seconds"]
    assert added["none"]["answer_tokens"] == added["auto"]["answer_tokens"] > 0
    assert measure("decoding", *DECODING, "--rounds", 1, "--again")["samples"]["rounds"] != first

    assert "--prompts questions.jsonl" in record["command"]
    assert str(tmp_path) not in json.dumps(record)


def test_batching_compares_with_the_code_of_the_baselines_checkout(measure, tmp_path, capsys):
    checkout = tmp_path / "earlier"
    shutil.copytree(command.ROOT / "litert_executor", checkout / "litert_executor")
    with (checkout / "litert_executor" / "__init__.py").open("a") as file:
        file.write('__version__ = "0.0.7"\n')
    measure("batching", "--baseline", checkout, "--long-prompt", 100, "--rounds", 1)
    table = capsys.readouterr().out
    assert re.search(r"\| One request alone, tokens/s \| [\d.,]+ \| Release 0\.0\.7", table)
    assert "| Greedy answers that equal those alone | 3 of 3 |" in table
    assert "| Seeded, constrained and cancelled answers that equal those alone | 3 of 3 |" in table


def test_traffic_charges_each_pass_and_each_step_of_the_head(measure, converted, capsys):
    compiled = converted["grouped a16w8 SM8650"].bundle
    moved = {name: counts["moved"] for name, counts in lx.Bundle.open(compiled).manifest().traffic.items()}
    samples = measure("traffic", "--compiled", compiled, "--drafters", "none", "mtp", model="grouped a16w8")["samples"]
    plain, drafted = samples["SM8650"]['`"none"`'], samples["SM8650"]['`"mtp"`']
    assert plain["bytes"] == plain["plain_bytes"] == plain["tokens"] * moved["decode"] > 0
    assert drafted["steps"] >= drafted["passes"]
    assert drafted["bytes"] > drafted["passes"] * moved["decode"] + drafted["steps"] * min(moved.values())
    assert '| `"auto"`, 4 requests at once |' in capsys.readouterr().out


def test_compiled_has_the_bytes_of_each_pass(converted, tmp_path):
    compiled = converted["grouped a16w8 SM8650"].bundle
    main(["compiled", "--model", "tiny", "--compiled", str(compiled), "--results", str(tmp_path)])
    (bundle,) = json.loads((tmp_path / "compiled-tiny.json").read_text())["samples"]["bundles"]
    expected = lx.Bundle.open(compiled).manifest().traffic["chunk_16"]
    assert {"role": "chunk", "rows": 16, "slots": 64, **expected} in bundle["passes"]


def test_hybrids_writes_a_random_checkpoint_converts_it_once_and_times_it(converted, tmp_path, monkeypatch, capsys):
    """A copy of a finished bundle stands in for the conversion."""
    model = converted["chatty"]
    conversions = []

    def copying(checkpoint, output, quantize):
        conversions.append(output)
        return ["sh", "-c", 'test "$0" = int8 && cp "$1" "$2"', quantize, model.bundle, output]

    monkeypatch.setattr(exports, "our_command", copying)
    flags = ["--geometries", model.checkpoint / "config.json", "--tokenizer", model.checkpoint, "--peers"]
    flags += ["--lengths", 70, "--count", 3, "--max-tokens", 4, "--long-prompt", 30, "--threads", 1]
    arguments = ["hybrids", *map(str, [*flags, "--folder", tmp_path, "--results", tmp_path])]
    main(arguments)
    table = capsys.readouterr().out
    assert re.search(r"\| Plain decoding at 70 cached tokens, tokens/s \| [\d.,]+ \|", table)
    assert re.search(r"over a pass of one, at 70 cached tokens \| [\d.]+× \|", table)
    record = tmp_path / "hybrids-Random-weights.json"
    samples = json.loads(record.read_text())["samples"]["config"]
    assert samples["decoding"]["70"][0]["litert-executor"]["decode_tokens"] == 3 * 4
    with safetensors.safe_open(next(tmp_path.glob("*/checkpoint/*.safetensors")), "pt") as weights:
        assert {weights.get_slice(name).get_dtype() for name in weights.keys()} == {"BF16"}  # noqa: SIM118

    converted_at = conversions[0].stat().st_mtime_ns
    main(arguments)
    assert json.loads(record.read_text())["samples"]["config"] == samples
    assert conversions[0].stat().st_mtime_ns == converted_at


@pytest.mark.parametrize(("name", "count"), [("LFM2.5-1.2B", 1170), ("Qwen3.5-0.8B", 752)])
def test_geometry_has_the_published_millions_of_weights(name, count):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**GEOMETRIES[name]))
    assert model.num_parameters() // 10**6 == count


def test_too_few_prompts_are_refused(measure):
    with pytest.raises(SystemExit, match="Only 3 prompts"):
        measure("decoding", "--count", 4)


def test_ik_llama_runs_a_batch_at_its_mean_lengths(tmp_path):
    """The stand-in takes 0.01 s for each token of a prompt, and 0.1 s for each step of a sequence."""
    program = tmp_path / "llama-batched-bench"
    program.write_text(f"""#!{sys.executable}
import sys
print("version: 1 (abc)", file=sys.stderr)
if "--version" not in sys.argv:
    prompt, steps, batch = (int(sys.argv[sys.argv.index(flag) + 1]) for flag in ("-npp", "-ntg", "-npl"))
    print("| PP | TG | B | T_PP s | T_TG s |\\n|---|---|---|---|---|")
    print(f"| {{prompt}} | {{steps}} | {{batch}} | {{0.01 * prompt * batch}} | {{0.1 * steps * batch}} |")
""")
    program.chmod(0o755)
    requests = [{"tokens": [1] * 10, "answer_length": 5}, {"tokens": [1] * 21, "answer_length": 12}]
    figures = IkLlamaCpp("model.gguf", 1, 256, str(program)).generate(requests)
    assert (figures["prompt_tokens"], figures["answer_tokens"]) == (31, 17)
    assert figures["seconds"] == pytest.approx(31 * 0.01 + 15 * 0.1)


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [([1, 2, 3, 4, 1, 2, 5, 6, 7, 1, 2], [5, 6]), ([1, 2, 3, 9, 2], []), ([7, 7, 7], [7])],
)
def test_peers_prompt_lookup_follows_the_latest_match(tokens, drafts):
    assert look_up(tokens, match_length=2, count=2) == drafts


def test_blend_is_fitted_to_the_odds_that_a_candidate_is_right():
    candidates = {"match": {7: 0.0}, "other": {OTHER_TOKEN: 0.0}}
    weights = fit_blend([(candidates, 7)] * 3000 + [(candidates, 8)] * 1000)
    assert weights["match"][0] - weights["other"][0] == pytest.approx(math.log(3), abs=0.02)
