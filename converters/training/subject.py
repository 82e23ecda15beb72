"""The model that a head is trained for, and the steps of training that need it."""

import dataclasses

import torch

from converters.checkpoint.checkpoint import Checkpoint
from converters.reports import Reports
from converters.training import recipes
from converters.training.borrowed import Borrowed
from converters.training.corpus import Corpus
from converters.training.grafting import Donor, grafted_head
from converters.training.new_head import new_head
from converters.training.scripts import Scripts
from converters.training.teacher import Teacher
from drafters.head_file import HeadFile, Reads
from drafters.mtp_head import Head
from litert_executor.text.tokenizer import JsonTokenizer

LONGEST_TEXT = 4096
_SAMPLE_TOKENS = 256


class Subject:
    """It keeps no hold on the checkpoint's model, which can be freed once the text is written."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._name, self._fingerprint = name, checkpoint.fingerprint
        self.borrowed, self.scripts = Borrowed.of(checkpoint), Scripts(checkpoint)
        self.tokenizer = JsonTokenizer(checkpoint.text.tokenizer_json().encode())
        self.longest = min(checkpoint.model.config.max_position_embeddings, LONGEST_TEXT)
        self.weights = sum(weight.stored.numel() for weight in set(checkpoint.weights.values()))

    def teacher(self, checkpoint: Checkpoint, device: torch.device, reports: Reports) -> Teacher:
        sample = self.scripts.framed(" ".join(recipes.SHORT))[: min(self.longest, _SAMPLE_TOKENS)]
        return Teacher(checkpoint, sample, device, reports)

    def first_head(self, donor: Donor | None, reads: Reads, corpus: Corpus) -> Head:
        if donor:
            return grafted_head(donor, self.tokenizer, self.borrowed, reads, corpus)
        return new_head(self.borrowed, reads, corpus)

    def stored(self, head: Head) -> HeadFile:
        file = head.to_file(self._name, self._fingerprint)
        return dataclasses.replace(file, spelling=file.spelling_in(self.tokenizer))

    def opened(self, stored: HeadFile) -> Head:
        head = Head.from_file(stored).requires_grad_()
        head.borrow_rows(self.borrowed.lm_head(head.tokens))
        return head
