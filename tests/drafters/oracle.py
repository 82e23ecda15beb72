"""Makes drafters with the model classes of speculators, and records their logits. It runs in an environment of its own.

    python oracle.py JOBS.json

A job has the arguments of `record`.
"""

# ruff: noqa: E402 - speculators reads the environment when it is imported

import functools
import json
import os
import sys
from pathlib import Path
from unittest import mock

os.environ |= {"TORCH_COMPILE_DISABLE": "1", "LOGURU_LEVEL": "ERROR"}
sys.modules["datasets"] = mock.MagicMock()  # speculators imports it for its own training loop

import safetensors.torch
import torch
import transformers
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.losses import resolve_loss_config
from speculators.models import dflash, dspark, eagle3, mtp
from speculators.proposals.greedy import GreedyTokenProposalConfig

DEPTH = 4  # of a chained drafter's record
EPOCHS = 3
CLASSES = {
    "eagle3": (eagle3.Eagle3SpeculatorConfig, eagle3.Eagle3DraftModel),
    "dflash": (dflash.DFlashSpeculatorConfig, dflash.DFlashDraftModel),
    "dspark": (dspark.DSparkSpeculatorConfig, dspark.DSparkDraftModel),
    "mtp": (mtp.MTPSpeculatorConfig, mtp.MTPDraftModel),
}


def new_drafter(checkpoint, kind, layers, settings, vocabulary=None):
    """An untrained drafter. `vocabulary` has the tokens of a reduced one, in order."""
    main = transformers.AutoConfig.from_pretrained(checkpoint).get_text_config()
    sizes = {"hidden_size": main.hidden_size, "vocab_size": main.vocab_size}
    layer_config = main if kind == "mtp" else transformers.AutoConfig.for_model(**sizes | layers)
    layer_config._attn_implementation = "eager"
    method = SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=str(checkpoint), architectures=[]),
    )
    if kind != "mtp":
        settings = settings | {"draft_vocab_size": main.vocab_size if vocabulary is None else len(vocabulary)}
    config_class, model_class = CLASSES[kind]
    drafter = model_class(config_class(transformer_layer_config=layer_config, speculators_config=method, **settings))
    if vocabulary is not None:
        is_drafted = torch.zeros(main.vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
        drafter.load_vocab_mappings(is_drafted, vocabulary - torch.arange(len(vocabulary)))
    drafter.load_verifier_weights()
    return drafter


@torch.no_grad()
def hidden_states(model, tokens):
    """The input of each layer, the last layer's output, and that after the final norm: each [1, T, hidden_size]."""
    last = []
    hook = model.model.layers[-1].register_forward_hook(lambda _, inputs, output: last.append(output))
    *before_layers, normed = model.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
    hook.remove()
    return [*before_layers, *last, normed]


def taps_of(drafter, hidden):
    count = len(hidden) - 2
    return torch.cat([hidden[layer] for layer in drafter.target_layer_ids or (2, count // 2, count - 3)], dim=-1)


def run(drafter, tokens, taps, last_hidden, is_root, blocks=None):
    """The drafter's own training pass over one text, from the roots that `is_root` marks. Returns its loss.

    A block drafter takes so many `blocks` of those at random, or by default all.
    """
    shift = int(isinstance(drafter, eagle3.Eagle3DraftModel))  # its row has a token, and the taps of the one before
    options = {"ttt_steps": DEPTH}
    if not shift:
        options = {"max_anchors": blocks or int(is_root[:, : -drafter.block_size].sum())}
    if isinstance(drafter, dspark.DSparkDraftModel):
        options["tv_loss_fn"] = resolve_loss_config("tv", "eager")["tv"][0]
    _, loss, _ = drafter(
        hidden_states=taps[:, : taps.shape[1] - shift],
        input_ids=tokens[:, shift:],
        document_ids=torch.zeros_like(tokens[:, shift:]),
        loss_mask=is_root[:, shift:],
        verifier_last_hidden_states=last_hidden[:, shift:],
        loss_config=resolve_loss_config("kl_div", "eager"),
        **options,
    )
    return loss


@torch.no_grad()
def logits_by_root(drafter, tokens, hidden):
    """[roots, depths, draft vocabulary], where every step takes the text's own token. The first root is token 1."""
    if isinstance(drafter, mtp.MTPDraftModel):
        return _mtp_logits(drafter, tokens, hidden[-1])
    found = []
    module = sys.modules[type(drafter).__module__]
    compute_metrics = module.compute_metrics
    is_root = torch.arange(tokens.shape[1])[None] > 0
    with mock.patch.object(module, "compute_metrics") as spy:
        spy.side_effect = lambda logits, *rest, **named: (
            found.append(logits[0]) or compute_metrics(logits, *rest, **named)
        )
        run(drafter, tokens, taps_of(drafter, hidden), hidden[-2], is_root)
    if isinstance(drafter, eagle3.Eagle3DraftModel):
        return torch.stack(found, dim=1)[:-DEPTH]
    return found[0].unflatten(0, (-1, drafter.block_size))[:, 0 if drafter.config.sample_from_anchor else 1 :]


def _mtp_logits(drafter, tokens, normed):
    """As vLLM drafts: each step appends a row with the last one's output, and attends to all the rows before it.

    The class's own `forward` is for training, where a deeper step attends to rows of its own depth instead.
    """
    chains = []
    for root in range(1, tokens.shape[1] - DEPTH):
        states = normed[:, :root]
        for depth in range(DEPTH):
            length = root + depth
            positions = torch.arange(length)[None]
            outputs = drafter.mtp_layers[0](
                hidden_states=states,
                token_embeddings=drafter.embed_tokens(tokens[:, 1 : length + 1]),
                attention_mask=torch.full((1, 1, length, length), -1e9).triu(1),
                position_embeddings=drafter.rotary_emb(states, positions.expand(3, 1, -1)),
            )
            states = torch.cat([states, outputs[:, -1:]], dim=1)
        chains.append(drafter.lm_head(states[0, root:]))
    return torch.stack(chains)


@functools.cache
def main_model(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)


@functools.cache
def cached_hidden_states(checkpoint, text):
    return [states.half() for states in hidden_states(main_model(checkpoint), torch.tensor([text]))]


def train(drafter, checkpoint, texts):
    """A few epochs, of one text a step. A block drafter starts from a quarter of the tokens."""
    optimizer = torch.optim.AdamW([weight for weight in drafter.parameters() if weight.requires_grad], 1.5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, EPOCHS * len(texts), pct_start=0.05)
    for step in range(EPOCHS * len(texts)):
        text = tuple(texts[step % len(texts)])
        hidden = [states.float() for states in cached_hidden_states(checkpoint, text)]
        is_root = torch.ones(1, len(text), dtype=torch.bool)
        run(drafter, torch.tensor([text]), taps_of(drafter, hidden), hidden[-2], is_root, len(text) // 4).backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def record(checkpoint, folder, tokens, kind, layers=None, settings=None, vocabulary=None, training_texts=None):
    """Saves a drafter, which is random or trained, and beside it its logits along the tokens."""
    torch.manual_seed(0)
    drafted = torch.tensor(vocabulary) if vocabulary else None
    drafter = new_drafter(checkpoint, kind, layers or {}, settings or {}, drafted)
    if training_texts:
        train(drafter, checkpoint, training_texts)
    else:
        for weight in drafter.parameters():
            if weight.requires_grad:  # norms start as ones and biases as zeros, which would hide a lost one
                weight.data += 0.2 * torch.randn_like(weight)
    drafter.eval().save_pretrained(folder)
    text = torch.tensor([tokens])
    logits = logits_by_root(drafter, text, hidden_states(main_model(checkpoint), text)).contiguous()
    drafted = torch.arange(logits.shape[-1]) if drafted is None else drafted
    safetensors.torch.save_file({"logits": logits, "vocabulary": drafted}, f"{folder}.safetensors")


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        record(**job)
