"""The forms that `compile` gives a16w8 graphs for Hexagon: folded rows and tiled attention."""

import io
from unittest import mock

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from hypothesis import given
from hypothesis import strategies as st

import litert_executor as lx
from converters.packing import compilation
from converters.reports import Reports
from litert_executor.backends import chips
from litert_executor.backends.qualcomm import attention, folding
from litert_executor.graph import outline
from litert_executor.graph.editing import kind_of
from tests import command, families, surgery, tiny
from tests.catalogue import convert_in_process


def shaped(bundle, folder):
    """The bundle with its graphs in those forms, but not compiled."""

    def change(graphs):
        for section in (surgery.MAIN, surgery.DRAFTER):
            compilation.shape_for_hexagon(graphs[section])

    return surgery.changed(bundle, folder, change)


def results(bundle):
    """Through whole and padded chunks, trees of each width, decode, and both steps of the head."""
    with lx.load(bundle) as llm:
        executor = llm.executor
        found = [executor.prefill(tiny.random_tokens(43))]
        root = executor.draft(5, None)
        found += [guess.hidden_state for guess in executor.runner.draft_nodes(executor.state, [(3, root), (4, root)])]
        for width in executor.widths:
            found.append(executor.verify(lx.DraftTree(tiny.random_tokens(width), [-1] + [0] * (width - 1))).logits)
        return found


@pytest.mark.parametrize(("name", "mask_values"), [("a16w8", 10**6), ("a16w8", 1500), ("gemma4 a16w8", 450)])
def test_results_do_not_change_and_no_mask_passes_the_limit(converted, tmp_path, monkeypatch, name, mask_values):
    monkeypatch.setattr(attention, "QUALCOMM_MASK_VALUES", mask_values)
    monkeypatch.setattr(attention, "_MAX_JOINT_VALUES", min(mask_values, 1000))
    if mask_values < 10**6:  # the logits then take the form of large ones
        monkeypatch.setattr(folding, "_MAX_UPRIGHT_LOGITS", 0)
        monkeypatch.setattr(folding, "_ROUND_VOCABULARY", 1)
    bundle = converted[name].bundle
    new = shaped(bundle, tmp_path)
    for found, expected in zip(results(new), results(bundle), strict=True):
        np.testing.assert_allclose(found, expected, atol=0.01)

    before, after = (max(outline.mask_sizes(lx.Bundle.open(one), surgery.MAIN).values()) for one in (bundle, new))
    assert after <= mask_values < before or after == before < mask_values


def test_linear_layers_get_rows_that_fill_the_tiles(converted, tmp_path):
    content = lx.Bundle.open(shaped(converted["a16w8"].bundle, tmp_path)).read(surgery.MAIN)
    model = flatbuffer_utils.read_model_from_bytearray(content)
    subgraph = next(subgraph for subgraph in model.subgraphs if subgraph.name == b"verify_32")
    linears = [one for one in subgraph.operators if kind_of(model, one) == schema.BuiltinOperator.FULLY_CONNECTED]
    assert {tuple(subgraph.tensors[one.inputs[0]].shape[:3]) for one in linears} == {(1, 8, 4)}


@given(group=st.integers(1, 8), rows=st.integers(1, 256), slots=st.integers(16, 131_072))
def test_tiles_take_each_query_once_with_at_most_a_mebibyte_of_scores(group, rows, slots):
    tiles = attention._tiles(group, rows, slots + rows)
    queries = [tile.first_query + offset for tile in tiles for offset in range(tile.heads * tile.rows)]
    assert queries == list(range(group * rows))
    assert all(tile.first_query % rows == tile.first_row for tile in tiles)
    assert all(2 * tile.heads * tile.rows * (slots + rows) <= 2**20 for tile in tiles)


@pytest.mark.chips
def test_layer_of_a_large_model_reads_its_weights_once(tmp_path):
    """It has the sizes of SmolLM2-1.7B. Without these forms, the chunk moves several times its weights."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 32}
    folder = families.save_checkpoint(tmp_path / "model", "smollm3", num_hidden_layers=1, no_rope_layers=[1], **sizes)
    model = tiny.Converted(folder, tmp_path / "m.litertlm")
    convert_in_process(model, "a16w8", (1024, (32,), (128,), (1024,)), allow_inaccurate=True)
    command.run("compile", model.bundle, "--soc", "SM8650", "-o", tmp_path / "npu.litertlm")
    traffic = lx.Bundle.open(tmp_path / "npu.litertlm").manifest().traffic
    weights_and_cache = 2048 * (4 * 2048 + 3 * 8192) + 2 * 2048 * 1024 * 2
    assert weights_and_cache < traffic["verify"]["moved"] < traffic["chunk_128"]["moved"] < 1.3 * weights_and_cache


@pytest.mark.chips
@pytest.mark.parametrize("soc", ["SM8650", "SM8850"])
def test_logits_of_64_rows_are_not_spilled(tmp_path, soc):
    """They have the size of SmolLM2's, and upright they would take most of the chip's own memory."""
    folder = families.save_checkpoint(tmp_path / "model", "smollm3", vocab_size=49_152, hidden_size=576)
    model = tiny.Converted(folder, tmp_path / "m.litertlm")
    convert_in_process(model, "a16w8", (256, (64,), (64,), (256,)), allow_inaccurate=True)
    command.run("compile", model.bundle, "--soc", soc, "-o", tmp_path / "npu.litertlm")
    assert lx.Bundle.open(tmp_path / "npu.litertlm").manifest().traffic["verify"]["spilled"] == 0


@pytest.mark.parametrize(("most_slots", "warns"), [(63, True), (64, False)])
def test_compile_warns_of_a_long_context_before_the_compiler_starts(
    converted, tmp_path, monkeypatch, most_slots, warns
):
    monkeypatch.setattr(compilation, "_MOST_QUALCOMM_SLOTS", most_slots)
    monkeypatch.setattr(compilation, "_compile_section", mock.Mock(side_effect=KeyboardInterrupt))
    bundle = lx.Bundle.open(converted["grouped a16w8"].bundle)
    chip = chips.Chip.named("SM8650")
    with pytest.raises(KeyboardInterrupt):
        compilation.compile_bundle(bundle, chip, None, tmp_path / "npu.litertlm", Reports(reports := io.StringIO()))
    assert ("may not finish for a cache of 64 slots" in reports.getvalue()) == warns


@pytest.mark.chips
def test_long_context_compiles_and_is_right_on_the_emulator(grouped, tmp_path):
    model = tiny.Converted(grouped.checkpoint, tmp_path / "long.litertlm")
    convert_in_process(model, "a16w8", (8192, (4,), (128,), (8192,)))
    command.run("compile", model.bundle, "--soc", "SM8850", "--no-weight-sharing", "-o", tmp_path / "npu.litertlm")
    tokens = tiny.random_tokens(250)
    with lx.load(tmp_path / "npu.litertlm", "npu-emulator") as llm:
        assert np.corrcoef(llm.executor.prefill(tokens), model.logits(tokens))[0, 1] > 0.99
