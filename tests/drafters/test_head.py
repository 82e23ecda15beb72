"""The head computes the same in training, in its exported graph and in the executor, given transformers' states."""

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

import litert_executor as lx
from converters.training.corpus import Text, read_text
from converters.training.distillation import DEPTH, DraftChains, stack_texts
from converters.training.teacher import MainModel
from drafters.head_file import HeadFile, Reads
from drafters.mtp_head import Head
from litert_executor.executor.npu_executor import PlainExecutor
from tests import heads
from tests.tiny import CONTEXT, random_tokens


def as_text(model, tokens, reads):
    """What the teacher records, from one ordinary pass of transformers."""
    states = model.model.model(torch.tensor([tokens]), use_cache=True)
    top = model.model.lm_head(states.last_hidden_state[0]).topk(8)
    cached = states.past_key_values.layers
    caches = torch.stack(
        [torch.cat([cached[layer].keys, cached[layer].values])[:, part] for layer, part in reads.places()]
    )
    in_answer = torch.ones(len(tokens), dtype=bool)
    return Text(
        torch.tensor(tokens), in_answer, states.last_hidden_state[0], top.indices, top.values, caches, torch.tensor(1)
    )


def torch_chain(model, tokens, root):
    """The text, and the head's guess and probabilities at each depth of the chain that starts at `root`."""
    head = Head.from_file(HeadFile.read(model.head))
    head.borrow_rows(model.model.lm_head.weight[head.tokens])
    chains = DraftChains(head, MainModel(heads.opened(model.checkpoint)))
    text = as_text(model, tokens, head.sizes.reads)
    batch = stack_texts([chains.project(text)])
    guesses = [step.guess for step in chains.run(batch, torch.tensor([[root]]), prune=False)]
    guesses = [guess._replace(hidden_states=head.project_out(guess.hidden_states)) for guess in guesses]
    return head, text, [(guess, chains.probabilities(guess, batch.tokens)[0, 0].numpy()) for guess in guesses]


def executor_chain(executor, tokens):
    guess = None
    chain = []
    for token in tokens[:DEPTH]:
        guess = executor.draft(token, guess)
        guessed, probabilities, activations, *_ = guess
        assert len(set(guessed[probabilities > 0])) == np.count_nonzero(probabilities)
        chain.append((np.bincount(guessed, probabilities, 320)[:320], activations))
    return chain


@pytest.mark.parametrize("root", [1, 16, 21, 24, 25, 100])  # around the borders of chunks and caches
@pytest.mark.parametrize("verified", [False, True], ids=["after prefill", "after a tree"])
def test_drafter_gives_the_torch_heads_guess_at_every_depth(each, environment, root, verified):
    tokens = random_tokens(root + DEPTH + 1)
    with lx.NpuExecutor(environment, lx.Bundle.open(each.bundle), threads=1) as executor:
        if verified and root > 2:
            executor.prefill(tokens[:root][::-1])  # an earlier chain, over other text, must leave nothing behind
            executor.draft(5, None)
            executor.truncate(0)
            executor.prefill(tokens[: root - 2])
            executor.verify(lx.DraftTree([tokens[root - 2], 9, tokens[root - 1], 9], [-1, 0, 0, 2]))
            executor.commit([0, 2])
        else:
            executor.prefill(tokens[:root])
        actual = executor_chain(executor, tokens[root:])
    for (guess, expected), (probabilities, activations) in zip(torch_chain(each, tokens, root)[2], actual, strict=True):
        np.testing.assert_allclose(probabilities, expected, rtol=2e-2, atol=1e-6)
        np.testing.assert_allclose(activations, guess.hidden_states[0, 0], atol=5e-3)


def test_int8_drafter_is_near_the_torch_head(converted, environment):
    model, tokens = converted["int8"], random_tokens(40)
    with lx.NpuExecutor(environment, lx.Bundle.open(model.bundle)) as executor:
        executor.prefill(tokens[:30])
        actual = executor_chain(executor, tokens[30:])
    for (_, expected), (probabilities, _) in zip(torch_chain(model, tokens, 30)[2], actual, strict=True):
        assert np.corrcoef(np.log(probabilities), np.log(expected))[0, 1] > 0.98
    assert lx.Bundle.open(model.bundle).sections["tf_lite_mtp_drafter"].size < (
        lx.Bundle.open(converted["grouped"].bundle).sections["tf_lite_mtp_drafter"].size
    )


def test_signatures_for_litert_lm_give_the_torch_heads_logits_over_the_whole_vocabulary(converted):
    model, tokens, root = converted["llama3"], random_tokens(40), 30
    head, text, chain = torch_chain(model, tokens, root)
    bundle = lx.Bundle.open(model.bundle)
    drafter, aux = (Interpreter(model_content=bundle.read(f"tf_lite_mtp_{name}")) for name in ("drafter", "aux"))
    position = np.array([root], np.int32)
    inputs = {"input_pos": position} | aux.get_signature_runner("rope")(input_pos=position)
    inputs |= aux.get_signature_runner("mask")(
        time_step=np.array(root, np.int32), input_tokens=np.zeros((1, 1), np.int32), valid_mask=np.ones((1, 1), bool)
    )
    whole = heads.whole_layers(heads.opened(model.checkpoint))
    for layer, cache in zip(whole.layers, as_text(model, tokens, whole).caches.numpy(), strict=True):
        keys, values = np.pad(cache, [(0, 0), (0, 0), (0, CONTEXT - len(tokens)), (0, 0)])
        inputs |= {f"kv_cache_k_{layer}": keys[None], f"kv_cache_v_{layer}": values[None].swapaxes(2, 3).copy()}

    activations = text.activations[root - 1].numpy()
    for token, (guess, _) in zip(tokens[root:], chain, strict=False):
        joined = np.concatenate([model.model.get_input_embeddings().weight[token].numpy(), activations])
        outputs = drafter.get_signature_runner("mtp_drafter")(activations=joined[None, None], **inputs)
        expected = np.full(320, -3e4)
        expected[head.tokens] = guess.logits[0, 0, :-1]
        np.testing.assert_allclose(outputs["logits"][0, 0], expected, atol=1e-3)
        activations = outputs["projected_activations"][0, 0]


def test_plain_drafter_reads_the_main_models_own_cache_buffers(grouped, environment):
    executor = PlainExecutor(environment, lx.Bundle.open(grouped.bundle))
    runner = executor.runner
    assert len(runner._drafting) == 3
    for slots, (pipeline,) in runner._drafting.items():
        main = runner._verifying[4, slots].main.inputs
        caches = {name: buffer for name, buffer in pipeline.drafter.inputs.items() if name.startswith("kv_cache")}
        assert len(caches) == 4 and all(buffer is main[name] for name, buffer in caches.items())


def test_teacher_records_what_transformers_computes(grouped, tmp_path):
    corpus = heads.write_corpus(heads.opened(grouped.checkpoint, whole=False), tmp_path / "work", texts=3, length=40)
    for entry in corpus.training:
        recorded = read_text(entry, heads.CPU)
        expected = as_text(grouped, recorded.tokens.tolist(), Reads((0, 1), (0, 0), 2))
        for name in ("activations", "caches"):
            assert np.corrcoef(getattr(recorded, name).flatten(), getattr(expected, name).flatten())[0, 1] > 0.99
        assert recorded.in_answer.tolist() == [False] * 8 + [True] * 32
        assert recorded.tokens[8:].tolist() == recorded.top_tokens[7:-1, 0].tolist()
