"""Heads for the tiny checkpoints."""

import math
import random

import torch

from converters.training.corpus import Corpus
from converters.training.distillation import Trainer
from converters.training.generation import run_scripts
from converters.training.initialization import new_head
from converters.training.reads import readable_layers
from converters.training.scripts import Draw
from converters.training.teacher import MainModel, Teacher
from drafters.head_file import HeadSizes, Reads
from drafters.mtp_head import Head
from tests.tiny import opened

CPU = torch.device("cpu")


def whole_layers(checkpoint):
    layers = tuple(readable_layers(checkpoint))
    return Reads(layers, (0,) * len(layers), checkpoint.geometry.caches[layers[0]].kv_heads)


def save_random_head(folder, path):
    """Writes a head in which every weight and every scale matters, and which drafts a third of the vocabulary.

    Where the model has several KV heads, it reads single ones, and projects to an inner size of its own.
    """
    checkpoint = opened(folder)
    config = checkpoint.model.config
    reads = whole_layers(checkpoint)
    cache = checkpoint.geometry.caches[reads.layers[0]]
    projects = cache.kv_heads > 1
    inner_size = 32 if projects else config.hidden_size
    if projects:
        first, last = reads.layers[0], reads.layers[-1]
        reads = Reads((last, first, last), (cache.kv_heads - 1, 1, 0), 1)
    torch.manual_seed(0)
    head = Head(HeadSizes(config.hidden_size, cache.kv_heads, cache.head_size, reads, inner_size, 100, 2, 40, projects))
    for name, tensor in head.state_dict().items():
        if name == "tokens":
            tensor.copy_(torch.randperm(config.vocab_size)[:100])
        else:
            tensor.copy_(0.5 + torch.rand_like(tensor) if "spread" in name else 0.1 * torch.randn_like(tensor))
    head.to_file(folder.name, checkpoint.fingerprint).write(path)
    return path


def _greedy_after_noise(seed, alphabet):
    for token in random.Random(seed).choices(alphabet, k=8):  # noqa: UP028
        yield token
    while True:
        yield Draw(0.0, may_stop=True, is_answer=True)


def write_corpus(checkpoint, work, texts, length, alphabet=range(2, 266), reads=None):
    work.mkdir()
    reads = reads or whole_layers(checkpoint)
    corpus = Corpus(work)
    teacher = Teacher(checkpoint, list(alphabet), CPU)
    scripts = [_greedy_after_noise(seed, alphabet) for seed in range(texts)]
    corpus.add(run_scripts(teacher, scripts, length, reads, (), math.inf, lambda tokens: None), 0.0)
    return corpus


def save_trained_head(folder, path, steps=60, alphabet=range(2, 266)):
    """Trains for a number of steps, where the command counts minutes, so a busy machine gets the same head."""
    checkpoint = opened(folder)
    model = MainModel(checkpoint)
    corpus = write_corpus(checkpoint, path.with_suffix(".work"), texts=600, length=32, alphabet=alphabet)
    head = new_head(model, whole_layers(checkpoint), corpus)
    trainer = Trainer(head, model, corpus, path.with_suffix(".unsaved"), CPU)
    for step in range(steps):
        trainer.step(3 * (1 - step / steps))
    head.to_file(folder.name, model.fingerprint).write(path)
    return path
