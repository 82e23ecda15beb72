"""Heads for the tiny checkpoints."""

import math
import random

import torch

from converters.training.borrowed import Borrowed
from converters.training.corpus import Corpus
from converters.training.fitting import Fitting
from converters.training.new_head import new_head
from converters.training.reads import readable_layers
from converters.training.scripts import Draw
from converters.training.teacher import Teacher
from converters.training.writing import write_texts
from drafters.head_file import HeadSizes, Reads
from drafters.mtp_head import Head
from tests.tiny import opened

CPU = torch.device("cpu")


def whole_layers(checkpoint):
    layers = tuple(readable_layers(checkpoint))
    return Reads(layers, (0,) * len(layers), checkpoint.geometry.caches[layers[0]].kv_heads)


def save_random_head(folder, path):
    """Every weight and every scale matters in it, and it knows a third of the vocabulary.

    Where the model has several KV heads, it reads single ones, and projects to an inner size of its own.
    """
    checkpoint = opened(folder)
    config, reads = checkpoint.model.config, whole_layers(checkpoint)
    cache, inner_size = checkpoint.geometry.caches[reads.layers[0]], config.hidden_size
    if projects := cache.kv_heads > 1:
        first, last = reads.layers[0], reads.layers[-1]
        reads, inner_size = Reads((last, first, last), (cache.kv_heads - 1, 1, 0), 1), 32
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
    corpus, teacher = Corpus(work), Teacher(checkpoint, list(alphabet), CPU)
    scripts = [_greedy_after_noise(seed, alphabet) for seed in range(texts)]
    corpus.add(write_texts(teacher, scripts, length, reads, (), math.inf, lambda tokens: None), 0.0)
    return corpus


def save_trained_head(folder, path, steps=60, alphabet=range(2, 266)):
    """Counts steps where the command counts minutes, so that a busy machine gets the same head."""
    checkpoint = opened(folder)
    fingerprint, borrowed = checkpoint.fingerprint, Borrowed.of(checkpoint)
    corpus = write_corpus(checkpoint, path.with_suffix(".work"), texts=600, length=32, alphabet=alphabet)
    head = new_head(borrowed, whole_layers(checkpoint), corpus)
    fitting = Fitting(head, borrowed, corpus, path.with_suffix(".unsaved"), CPU)
    for step in range(steps):
        fitting.step(3 * (1 - step / steps))
    head.to_file(folder.name, fingerprint).write(path)
    return path
