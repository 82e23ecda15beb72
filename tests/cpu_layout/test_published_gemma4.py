"""A tiny model in the layout of Google's published Gemma 4: int2 and int4 by channel, static scales, an int8 cache."""

import litert_lm
import pytest

import litert_executor as lx
from benchmarks.gemma4_bundle import Geometry, word, write_bundle
from litert_executor.graph import outline
from litert_executor.graph.editing import kind_of, read_signatures
from tests.litert_lm_runtime import litert_lm_sequel, speculation
from tests.scripted import make_drafter
from tests.tiny import random_tokens

pytestmark = pytest.mark.slow
TINY = Geometry(320, 64, 6, 4, 2, 4, 32, 8, 64, 32, 64, 64, (4, 16))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    write_bundle(TINY, path := tmp_path_factory.mktemp("gemma4") / "model.litertlm")
    return path


def test_every_matmul_is_ours_and_its_drafter_feeds_trees(bundle, cache, caplog):
    prompt = random_tokens(30)
    with lx.load(bundle, threads=1) as llm:
        plain = llm.generate(prompt, max_tokens=20, ignore_eos=True, drafter="none").tokens
        for name in ("auto", "mtp", "branching"):
            drafter = make_drafter(name, prompt + plain)
            result = llm.generate(prompt, max_tokens=20, ignore_eos=True, drafter=drafter, width=8)
            assert result.tokens == plain, name
            assert name != "mtp" or 8 in result.stats.passes_by_width
    assert not caplog.text
    files = list(cache.rglob("*_fused-*.tflite"))
    models = [read_signatures(memoryview(file.read_bytes())) for file in files]
    kinds = {kind_of(model, operator) for model in models for graph in model.subgraphs for operator in graph.operators}
    assert len(files) == 2 and not {"FULLY_CONNECTED", "BATCH_MATMUL"} & set(map(outline.operator_name, kinds))


@pytest.mark.parametrize("drafts", [False, True])
def test_litert_lm_runs_the_file_and_mostly_chooses_our_token(bundle, drafts):
    """The two round a few sums the other way, and a random model's best tokens lie close together."""
    prompts = [random_tokens(count) for count in range(3, 43, 2)]
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    options = {"cache_dir": ":nocache", "max_num_tokens": 64, "speculative_decoding_config": speculation(drafts)}
    with litert_lm.Engine(str(bundle), backend=litert_lm.Backend.CPU(), **options) as engine:
        theirs = [litert_lm_sequel(engine, " ".join(map(word, prompt)), 1) for prompt in prompts]
    with lx.load(bundle, threads=1) as llm:
        ours = [word(llm.generate(prompt, max_tokens=1, ignore_eos=True).tokens[0]) for prompt in prompts]
    assert len(set(ours)) > 10
    assert sum(text.strip().startswith(own) for text, own in zip(theirs, ours, strict=True)) >= 16
