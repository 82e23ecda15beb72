"""The first load's check can fail: each test breaks the derivation a little, as a fault of ours would."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import BuiltinOperator as Kind

import litert_executor as lx
from litert_executor.backends.cpu import attention_extraction, derivation, matmul_fusion, mixer_extraction
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.executor.dry_run import DryRun
from litert_executor.executor.preparation import Strategy
from litert_executor.graph import widening
from litert_executor.graph.dataflow import PatternError

pytestmark = pytest.mark.slow


def change_result(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **named: change(original(*given, **named)))


def rope_turns_too_fast(patch):
    """By a thousandth, in the wide graphs only."""

    def rule(widener, operator):
        graph = widener.graph
        widener._elementwise(operator)
        turn = graph.subgraph.operators[-1]
        with graph.inserting_before(turn):
            operands = [turn.inputs[0], graph.constant(np.float32([1.001]))]
            turn.inputs = [graph.run(Kind.MUL, operands, graph.tensor(graph.tensors[operands[0]].shape))]

    for kind in (Kind.SIN, Kind.COS):
        patch.setitem(widening._RULES, kind, rule)


def window_is_one_too_long(patch):
    change_result(patch, derivation, "cut_attentions", lambda cut: cut._replace(window=cut.window + 1))


def no_layer_slides(patch):
    change_result(patch, attention_extraction, "_cut", lambda plan: plan._replace(slides=False))


def scores_are_scaled_a_hundredth_more(patch):
    change_result(patch, attention_extraction._Matcher, "_scores", lambda found: (found[0], found[1] * 1.01, found[2]))


def convolution_lacks_its_bias(patch):
    change_result(patch, mixer_extraction, "_operands", lambda cut: (cut[0], cut[1]._replace(has_offsets=False)))


def matmuls_take_another_norm(patch):
    change_result(patch, matmul_fusion, "_match_weighted_norm", lambda norm: norm and (*norm[:2], 0.3))


def matmuls_take_shifted_scales(patch):
    def shifted(constants):
        weights, scales, biases = constants
        return [weights, np.lib.stride_tricks.as_strided(scales[1:], scales.shape), biases]

    change_result(patch, matmul_fusion, "_constants", shifted)


@pytest.mark.parametrize(
    ("name", "strategy", "mutate"),
    [
        ("int8", Strategy.FUSED, rope_turns_too_fast),
        ("int8", Strategy.CHAINS, rope_turns_too_fast),
        ("int8", Strategy.FUSED, scores_are_scaled_a_hundredth_more),
        ("int8", Strategy.FUSED, matmuls_take_another_norm),
        ("int8", Strategy.FUSED, matmuls_take_shifted_scales),
        ("gemma4", Strategy.FUSED, window_is_one_too_long),
        ("ring", Strategy.FUSED, no_layer_slides),
        ("lfm2", Strategy.FUSED, convolution_lacks_its_bias),
    ],
)
def test_wrong_derivation_is_caught(exports, tmp_path, monkeypatch, name, strategy, mutate):
    dry_run = DryRun(lx.Bundle.open(exports(name).bundle), strategy, Device.create(create_environment(), "cpu", 1))
    dry_run.run(tmp_path, 4096)
    mutate(monkeypatch)
    with pytest.raises(PatternError, match="differs from its own"):
        dry_run.run(tmp_path, 4096)
