"""Trains a head from start to end, by self-distillation: the model writes the text, and is the teacher on it."""

import json
import time
from pathlib import Path

import safetensors
import torch

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import Source
from converters.mtp.data import recipes
from converters.mtp.data.authoring import ANSWER_ROOM, Authoring
from converters.mtp.data.corpus import Corpus
from converters.mtp.data.scripts import Scripts
from converters.mtp.data.teacher import Teacher
from converters.mtp.training.borrowed import Borrowed
from converters.mtp.training.fitting import Fitting
from converters.mtp.training.layers import choose_layers
from converters.mtp.training.new_head import new_head
from converters.reports import Reports
from litert_executor import storage
from litert_executor.errors import Error
from litert_executor.runtime.device import usable_cores

_WORK_VERSION = 1  # of the files in the work folder
_WRITING_SHARE = 0.55
_LONGEST_TEXT = 4096
_SCORINGS = 8


def train(source: Source, name: str, output: Path, work: Path, minutes: float, reports: Reports) -> None:
    """Trains a head. `work` holds prompts.json, and all that a later run needs to go on from this one."""
    torch.set_num_threads(min(usable_cores(), torch.get_num_threads()))
    torch.set_flush_denormal(True)  # tiny probabilities would otherwise slow a CPU down many times
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    checkpoint = Checkpoint.open(source, _LONGEST_TEXT, whole=True)
    fingerprint, borrowed, scripts = checkpoint.fingerprint, Borrowed.of(checkpoint), Scripts(checkpoint)
    longest = min(checkpoint.model.config.max_position_embeddings, _LONGEST_TEXT)
    prompts = _prompts(work / "prompts.json", scripts, longest - ANSWER_ROOM)
    layers = _claim(work, checkpoint, fingerprint, prompts)
    seconds, saved, progress = 60 * minutes, work / "fitting.safetensors", _Progress(reports, minutes)

    try:
        corpus = Corpus(work)
        going_on = f"Going on from the {corpus.tokens:,} tokens" if corpus.tokens else "Keeping the work"
        reports.send(
            note=f"Training on the {device.type.upper()}. {going_on} in {work}; a stopped run resumes from there."
        )
        if not saved.exists():
            teacher = Teacher(checkpoint, scripts.framed(" ".join(recipes.SHORT))[: min(longest, 384)], device)
            Authoring(teacher, scripts, prompts, layers, longest, borrowed.lm_head.shape[1]).fill(
                corpus,
                _WRITING_SHARE * seconds,
                lambda now, tokens: progress.show(now, f"{tokens:,} tokens written"),
                reports,
            )
            del teacher
        del checkpoint
        if not corpus.training:
            raise Error(f"{minutes:g} minutes are too few to write any text with this model. Give more --minutes.")
        if corpus.answer_tokens < corpus.tokens / 20:
            reports.send(
                warning=f"Only {corpus.answer_tokens:,} of the {corpus.tokens:,} tokens are answers, so the head "
                "will be weak. Give more --minutes, or shorter --prompts."
            )
        head = new_head(borrowed, layers, corpus)
        fitting = Fitting(head, borrowed, corpus, saved, device)
        _fit(fitting, corpus, seconds, progress, reports)
    except safetensors.SafetensorError as error:
        raise Error(f"The work in {work} is damaged ({error}). Delete that folder to start again.") from None
    except torch.OutOfMemoryError:
        raise Error(
            "The GPU has too little memory for this model. Set CUDA_VISIBLE_DEVICES= to train on the CPU."
        ) from None
    head.to_file(name, fingerprint).write(output)


class _Progress:
    def __init__(self, reports: Reports, minutes: float) -> None:
        self._reports, self._minutes, self._due = reports, minutes, 0.0

    def show(self, seconds: float, what: str) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + 2
            self._reports.send(progress=f"{what} ({seconds / 60:.1f}/{self._minutes:g} minutes)")


def _fit(fitting: Fitting, corpus: Corpus, seconds: float, progress: _Progress, reports: Reports) -> None:
    budget = max(seconds - corpus.seconds, 0)
    due = fitting.seconds + budget / _SCORINGS

    def score() -> None:
        shares = ", ".join(f"{share:.0%} at depth {depth}" for depth, share in enumerate(fitting.acceptance(), start=1))
        reports.send(
            note=f"Step {fitting.steps:,}, on {corpus.tokens:,} tokens. Held-out acceptance: {shares or 'no answers'}."
        )

    def on_step() -> None:
        nonlocal due
        progress.show(corpus.seconds + fitting.seconds, f"step {fitting.steps:,}")
        if due <= fitting.seconds < 0.95 * budget:
            due += budget / _SCORINGS
            score()

    score()
    fitting.run(budget, on_step)
    if not fitting.steps:
        raise Error(
            f"Writing the text took {corpus.seconds / 60:.2g} minutes, and left none to train. Give more --minutes."
        )
    score()


def _prompts(path: Path, scripts: Scripts, longest: int) -> list[list[int]]:
    prompts = []
    for prompt in json.loads(path.read_bytes()):
        prompts.append(scripts.framed(prompt["text"]))
        if len(prompts[-1]) > longest:
            raise Error(
                f"The prompt on line {prompt['line']} has {len(prompts[-1]):,} tokens, and training takes up to "
                f"{longest:,}. Shorten it, or leave it out."
            )
    return list(map(list, dict.fromkeys(map(tuple, prompts))))


def _claim(work: Path, checkpoint: Checkpoint, fingerprint: str, prompts: list[list[int]]) -> list[int]:
    """Makes sure that whatever is in `work` belongs to this job, and returns the job's layers."""
    path = work / "job.json"
    job = {"release": _WORK_VERSION, "checkpoint": fingerprint, "--prompts file": storage.short_hash(repr(prompts))}
    if not any(work.glob("*.safetensors")):
        with storage.replacing(path) as partial:
            partial.write_text(json.dumps(job | {"layers": choose_layers(checkpoint)}))
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise Error(f"The work in {work} is damaged: {path.name} cannot be read. Delete that folder.") from None
    if other := [what for what in job if found.get(what) != job[what]]:
        raise Error(
            f"{work} holds unfinished work from another {other[0]}. Run as before to finish it, or delete that folder "
            "to start again."
        )
    return found["layers"]
