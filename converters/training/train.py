"""Trains a head from start to end, by self-distillation: the model writes the text, and is the teacher on it."""

import dataclasses
import json
import time
from pathlib import Path

import safetensors
import torch

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import Source
from converters.reports import Reports
from converters.training import forecast
from converters.training.authoring import ANSWER_ROOM, Authoring
from converters.training.corpus import Corpus
from converters.training.fitting import Fitting
from converters.training.grafting import Donor
from converters.training.reads import choose_reads, readable_layers
from converters.training.score import Score
from converters.training.scripts import Scripts
from converters.training.subject import LONGEST_TEXT, Subject
from drafters.head_file import HeadFile, Reads
from litert_executor.backends.litert.device import usable_cores
from litert_executor.errors import Error
from litert_executor.store import storage
from litert_executor.text.tokenizer import JsonTokenizer

_WORK_VERSION = 3  # of the files in the work folder
_SCORINGS = 8


@dataclasses.dataclass(frozen=True)
class Job:
    name: str  # the checkpoint's
    output: Path
    work: Path  # holds inputs.json, and all that a later run needs to go on from this one
    minutes: float
    start: HeadFile | None
    reports: Reports


def train(source: Source, job: Job) -> None:
    torch.set_num_threads(min(usable_cores(), torch.get_num_threads()))
    torch.set_flush_denormal(True)  # tiny probabilities would otherwise slow a CPU down many times
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        _train(source, job, device)
    except safetensors.SafetensorError as error:
        raise Error(f"The work in {job.work} is damaged ({error}). Delete that folder to start again.") from None
    except torch.OutOfMemoryError:
        raise Error(
            "The GPU has too little memory for this model. Set CUDA_VISIBLE_DEVICES= to train on the CPU."
        ) from None


def _train(source: Source, job: Job, device: torch.device) -> None:
    checkpoint, reports = Checkpoint.open(source, LONGEST_TEXT, whole=device.type == "cuda"), job.reports
    subject = Subject(checkpoint, job.name)
    prompts = _prompts(job.work / "inputs.json", subject.scripts, subject.longest - ANSWER_ROOM)
    kept = job.start if job.start and _fits(job.start, checkpoint, subject.tokenizer) else None
    reads, first = _claim(job, checkpoint, prompts, kept), job.work / "first-head.safetensors"
    donor = Donor.of(job.start, reports) if job.start and not (kept or first.exists()) else None
    corpus, progress = Corpus(job.work), _Progress(reports, job.minutes)
    going_on = f"Going on from the {corpus.tokens:,} tokens" if corpus.tokens else "Keeping the work"
    reports.send(
        note=f"Training on the {device.type.upper()}. {going_on} in {job.work}; a stopped run resumes from there."
    )

    if not first.exists():
        teacher = subject.teacher(checkpoint, device, reports)
        seconds = 60 * job.minutes * forecast.writing_share(subject.weights)
        tokens = corpus.tokens + forecast.writing_rate(teacher) * max(seconds - corpus.seconds, 0)
        reports.send(note=forecast.before(tokens, seconds, has_start=job.start is not None, is_kept=kept is not None))
        seed = kept.own_fingerprint if kept else ""  # or it would get the very text that it has learned
        Authoring(teacher, subject.scripts, prompts, reads, subject.longest, seed).fill(
            corpus, seconds, lambda now, tokens: progress.show(now, f"{tokens:,} tokens written"), reports
        )
        del teacher
    del checkpoint
    _check_enough(corpus, job)
    if not first.exists():
        reports.send(progress="fitting the head's projections")
        with storage.replacing(first) as partial:
            (kept or subject.stored(subject.first_head(donor, reads, corpus))).write(partial)
        del donor

    head, saved = subject.opened(HeadFile.read(first)), job.work / "fitting.safetensors"
    fitting = Fitting(head, subject.borrowed, corpus, saved, device, is_new=job.start is None)
    score = _fit(fitting, corpus, 60 * job.minutes, progress, reports)
    reports.send(note=forecast.after(score, head, subject.weights))
    subject.stored(head).write(job.output)


def _fits(head: HeadFile, checkpoint: Checkpoint, tokenizer: JsonTokenizer) -> bool:
    spec = checkpoint.spec
    caches = {at: (spec.layers[at].kv_heads, spec.layers[at].head_size) for at in readable_layers(checkpoint)}
    is_spelled_alike = head.spelling in (None, head.spelling_in(tokenizer))
    return is_spelled_alike and not head.mismatch(spec.hidden_size, spec.vocabulary_size, caches)


def _check_enough(corpus: Corpus, job: Job) -> None:
    if not corpus.training:
        raise Error(f"{job.minutes:g} minutes are too few to write any text with this model. Give more --minutes.")
    if corpus.answer_tokens < corpus.tokens / 20:
        job.reports.send(
            warning=f"Only {corpus.answer_tokens:,} of the {corpus.tokens:,} tokens are answers, so the head "
            "will be weak. Give more --minutes, or shorter --prompts."
        )


class _Progress:
    def __init__(self, reports: Reports, minutes: float) -> None:
        self._reports, self._minutes, self._due = reports, minutes, 0.0

    def show(self, seconds: float, what: str) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + 2
            self._reports.send(progress=f"{what} ({seconds / 60:.1f}/{self._minutes:g} minutes)")


def _fit(fitting: Fitting, corpus: Corpus, seconds: float, progress: _Progress, reports: Reports) -> Score:
    budget = max(seconds - corpus.seconds, 0)
    due = fitting.seconds + budget / _SCORINGS

    def score() -> Score:
        found = fitting.score()
        shares = ", ".join(f"{share:.0%} at depth {depth}" for depth, share in enumerate(found.acceptance, start=1))
        reports.send(
            note=f"Step {fitting.steps:,}, on {corpus.tokens:,} tokens. Held-out acceptance: {shares or 'no answers'}."
        )
        return found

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
    return score()


def _prompts(path: Path, scripts: Scripts, longest: int) -> list[list[int]]:
    """The user's prompts, and those that ask about the passages of the user's texts."""
    inputs = json.loads(path.read_bytes())
    prompts = [prompt for text in inputs["texts"] for prompt in scripts.about(text, longest)]
    for prompt in inputs["prompts"]:
        prompts.append(scripts.framed(prompt["text"]))
        if len(prompts[-1]) > longest:
            raise Error(
                f"The prompt on line {prompt['line']} has {len(prompts[-1]):,} tokens, and training takes up to "
                f"{longest:,}. Shorten it, or leave it out."
            )
    return list(map(list, dict.fromkeys(map(tuple, prompts))))


def _claim(job: Job, checkpoint: Checkpoint, prompts: list[list[int]], kept: HeadFile | None) -> Reads:
    """Makes sure that whatever is in the work folder belongs to this job, and returns what its head reads."""
    work, path = job.work, job.work / "job.json"
    own = {
        "release": _WORK_VERSION,
        "checkpoint": checkpoint.fingerprint,
        "--prompts file or --text": storage.short_hash(repr(prompts)),
        "--from head": job.start and job.start.own_fingerprint,
    }
    if not any(work.glob("*.safetensors")):
        with storage.replacing(path) as partial:
            partial.write_text(json.dumps(own | {"reads": kept.sizes.reads if kept else choose_reads(checkpoint)}))
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise Error(f"The work in {work} is damaged: {path.name} cannot be read. Delete that folder.") from None
    if other := [what for what in own if found.get(what) != own[what]]:
        raise Error(
            f"{work} holds unfinished work from another {other[0]}. Run as before to finish it, or delete that folder "
            "to start again."
        )
    layers, first_heads, kv_heads = found["reads"]
    return Reads(tuple(layers), tuple(first_heads), kv_heads)
