"""`train-drafter` from start to end: generate the training data, initialize a head, and distill into it.

Each phase leaves its result in the job's work folder, so a run that was stopped resumes where it was.
"""

import dataclasses
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import Source
from converters.reports import Reports
from converters.training.corpus import Corpus
from converters.training.distillation import NEW_HEAD_RATE, REUSED_HEAD_RATE, TRANSFERRED_HEAD_RATE, Score, Trainer
from converters.training.generation import ANSWER_ROOM, DataGenerator
from converters.training.initialization import Donor, new_head, transfer_head
from converters.training.reads import choose_reads, readable_layers
from converters.training.scripts import Scripts
from converters.training.teacher import CALIBRATION_TOKENS, MainModel, Teacher
from converters.training.traffic import Recording
from converters.training.transcripts import Traffic
from drafters.head_file import HeadFile, Reads, shipped_head
from drafters.mtp_head import Head
from litert_executor.backends.cores import usable_cores
from litert_executor.errors import Error
from litert_executor.store import storage

MAX_TEXT_LENGTH = 4096  # tokens
_WORK_VERSION = 3  # of the files in the work folder
_EVALUATIONS = 8  # in a run
_PROGRESS_SECONDS = 2

# The forecasts' constants are fitted to the training runs in docs/performance.md.
_SUGGESTED_DONOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TIMED_BATCH_SIZE = 24
_NEW_HEAD_CURVE = (1.42, 0.1)  # tokens per pass after 16,000 tokens of data, and the gain for each doubling
_TRAINED_HEAD_CURVE = (1.55, 0.08)
_MAX_TOKENS_PER_PASS = 2.2
_OUT_OF_DOMAIN_SHARE = 0.78  # of the drafts that held-out text accepts, how many other kinds of prompt do
_PASS_COST = 1.3  # of four rows, relative to one, on a CPU
_STEPS_PER_PASS = 2.2  # of the head, at width 4
_HEAD_WEIGHT_COST = 2.0  # relative to a weight of the main model, since small matmuls are less efficient


@dataclasses.dataclass(frozen=True)
class Job:
    name: str  # the checkpoint's
    output: Path
    work: Path  # holds inputs.json, and all that a later run needs to resume this one
    minutes: float
    start: HeadFile | None  # the head of --from
    reports: Reports
    traffic: Sequence[Recording] = ()  # the rest of --from
    threads: int | None = None


class _Prepared(NamedTuple):
    model: MainModel
    corpus: Corpus
    first_head: HeadFile
    learning_rate: float


def train(source: Source, job: Job) -> None:
    """Trains a head for the checkpoint, and writes it to `job.output`."""
    torch.set_num_threads(job.threads or min(usable_cores(), torch.get_num_threads()))
    torch.set_flush_denormal(True)  # tiny probabilities would otherwise slow a CPU down many times
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    progress = _Progress(job)
    try:
        model, corpus, first_head, learning_rate = _prepare(source, job, device, progress)
        head = model.load_head(first_head)
        trainer = Trainer(head, model, corpus, job.work / "fitting.safetensors", device, learning_rate)
        before, score = _distill(trainer, corpus, job, progress)
    except safetensors.SafetensorError as error:
        raise Error(f"The work in {job.work} is damaged ({error}). Delete that folder to start again.") from None
    except torch.OutOfMemoryError:
        raise Error(
            "The GPU has too little memory for this model. Set CUDA_VISIBLE_DEVICES= to train on the CPU."
        ) from None
    if corpus.held_out_traffic:
        _report_gain(before, score, len(corpus.held_out_traffic), job.reports)
    else:
        job.reports.send(note=_speed_forecast(score, head, model.weight_count))
    model.head_file(head, job.name).write(job.output)


@dataclasses.dataclass
class _Progress:
    """Reports how much of the job's time is used, at most once every few seconds."""

    job: Job
    next_report: float = 0.0

    def show(self, seconds: float, status: str) -> None:
        if time.monotonic() >= self.next_report:
            self.next_report = time.monotonic() + _PROGRESS_SECONDS
            self.job.reports.send(progress=f"{status} ({seconds / 60:.1f}/{self.job.minutes:g} minutes)")


def _prepare(source: Source, job: Job, device: torch.device, progress: _Progress) -> _Prepared:
    """Generates the training data and initializes the head, unless an earlier run has done so."""
    checkpoint = Checkpoint.open(source, MAX_TEXT_LENGTH, whole=device.type == "cuda")
    model = MainModel(checkpoint)
    scripts = Scripts(checkpoint)
    max_length = min(checkpoint.model_context, MAX_TEXT_LENGTH)
    prompts = _read_prompts(job.work / "inputs.json", scripts, max_length - ANSWER_ROOM)
    traffic = Traffic.of(job.traffic, scripts, max_length, job.reports) if job.traffic else None
    if traffic:
        prompts += traffic.prompts(max_length - ANSWER_ROOM)
        job = _with_default_start(job, checkpoint)
    # The head of --from is either reused as it is, or is a donor, which is transferred.
    reused = job.start if job.start and fits_unchanged(job.start, checkpoint, model) else None
    reads = _claim_work_folder(job, checkpoint, prompts, traffic, reused)
    first_head = job.work / "first-head.safetensors"
    donor = Donor.of(job.start, job.reports) if job.start and not reused and not first_head.exists() else None
    corpus = Corpus(job.work)
    status = f"Going on from the {corpus.tokens:,} tokens" if corpus.tokens else "Keeping the work"
    job.reports.send(
        note=f"Training on the {device.type.upper()}. {status} in {job.work}; a stopped run resumes from there."
    )

    if not first_head.exists():
        calibration = scripts.calibration_tokens()[: min(max_length, CALIBRATION_TOKENS)]
        teacher = Teacher(checkpoint, calibration, device, job.reports)
        seconds = 60 * job.minutes * generation_share(model.weight_count)
        expected_tokens = corpus.tokens + _tokens_per_second(teacher) * max(seconds - corpus.seconds, 0)
        job.reports.send(note=_data_forecast(expected_tokens, seconds, job.start, reused))
        seed = reused.own_fingerprint if reused else ""  # or a reused head would get the very data that it has learned
        DataGenerator(teacher, scripts, prompts, reads, max_length, seed, traffic).fill(
            corpus, seconds, lambda elapsed, tokens: progress.show(elapsed, f"{tokens:,} tokens written"), job.reports
        )
        del teacher
    del checkpoint  # frees the model's layers before a donor's are loaded
    _check_corpus(corpus, job, traffic)

    if not first_head.exists():
        job.reports.send(progress="fitting the head's projections")
        file = reused
        if file is None:
            head = transfer_head(donor, model, reads, corpus) if donor else new_head(model, reads, corpus)
            file = model.head_file(head, job.name)
        with storage.replacing(first_head) as partial:
            file.write(partial)
    learning_rate = REUSED_HEAD_RATE if reused else TRANSFERRED_HEAD_RATE if job.start else NEW_HEAD_RATE
    return _Prepared(model, corpus, HeadFile.read(first_head), learning_rate)


def _with_default_start(job: Job, checkpoint: Checkpoint) -> Job:
    """Traffic is for a head that is in use. Unless --from names one, that is the head that ships for the model."""
    shipped = None if job.start else shipped_head(checkpoint.fingerprint)
    if shipped:
        job.reports.send(note=f"Going on from the head that ships for {shipped.source}.")
    return dataclasses.replace(job, start=job.start or shipped)


def _read_prompts(path: Path, scripts: Scripts, max_tokens: int) -> list[list[int]]:
    """The distinct prompts of --prompts, and those about the passages of --text, as tokens."""
    inputs = json.loads(path.read_bytes())
    prompts = [prompt for text in inputs["texts"] for prompt in scripts.prompts_about(text, max_tokens)]
    for prompt in inputs["prompts"]:
        tokens = scripts.chat_tokens(prompt["text"])
        if len(tokens) > max_tokens:
            raise Error(
                f"The prompt on line {prompt['line']} has {len(tokens):,} tokens, and training takes up to "
                f"{max_tokens:,}. Shorten it, or leave it out."
            )
        prompts.append(tokens)
    return [list(tokens) for tokens in dict.fromkeys(map(tuple, prompts))]


def fits_unchanged(head: HeadFile, checkpoint: Checkpoint, model: MainModel) -> bool:
    """Whether the model has the head's shapes and tokenizer, as a fine-tune of the head's own model does."""
    layers = model.caches
    caches = {index: (layers[index].kv_heads, layers[index].head_size) for index in readable_layers(checkpoint)}
    has_same_tokens = head.spelling in (None, head.spelling_in(model.tokenizer))
    return has_same_tokens and not head.mismatch(model.spec.hidden_size, model.spec.vocabulary_size, caches)


def _claim_work_folder(
    job: Job, checkpoint: Checkpoint, prompts: Sequence[list[int]], traffic: Traffic | None, reused: HeadFile | None
) -> Reads:
    """Checks that any work in the folder is this job's. Returns the parts of the KV cache that the job records."""
    path = job.work / "job.json"
    identity = {  # the keys complete the error message below
        "release": _WORK_VERSION,
        "checkpoint": checkpoint.fingerprint,
        "traffic in --from": storage.short_hash(repr(traffic)) if traffic else None,
        "--prompts file or --text": storage.short_hash(repr(prompts)),
        "--from head": job.start.own_fingerprint if job.start else None,
    }
    if not any(job.work.glob("*.safetensors")):
        reads = reused.sizes.reads if reused else choose_reads(checkpoint)
        with storage.replacing(path) as partial:
            partial.write_text(json.dumps(identity | {"reads": reads}))
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise Error(f"The work in {job.work} is damaged: {path.name} cannot be read. Delete that folder.") from None
    for key, value in identity.items():
        if stored.get(key) != value:
            raise Error(
                f"{job.work} holds unfinished work from another {key}. Run as before to finish it, or delete that "
                "folder to start again."
            )
    layers, first_heads, kv_heads = stored["reads"]
    return Reads(tuple(layers), tuple(first_heads), kv_heads)


def _check_corpus(corpus: Corpus, job: Job, traffic: Traffic | None) -> None:
    if not corpus.training:
        raise Error(f"{job.minutes:g} minutes are too few to write any text with this model. Give more --minutes.")
    given = len(traffic.training) + len(traffic.held_out) if traffic else 0
    if corpus.traffic_texts < given:
        job.reports.send(
            warning=f"The time sufficed to read {corpus.traffic_texts:,} of the {given:,} texts of --from. "
            "Give more --minutes to learn from all."
        )
    if corpus.answer_tokens < corpus.tokens / 20:
        job.reports.send(
            warning=f"Only {corpus.answer_tokens:,} of the {corpus.tokens:,} tokens are answers, so the head "
            "will be weak. Give more --minutes, or shorter --prompts."
        )


def _distill(trainer: Trainer, corpus: Corpus, job: Job, progress: _Progress) -> tuple[float, Score]:
    """Trains for the rest of the job's time, reporting the held-out acceptance as it goes.

    Returns the tokens per pass before any training, and the score after it.
    """
    seconds = max(60 * job.minutes - corpus.seconds, 0)
    next_evaluation = trainer.seconds + seconds / _EVALUATIONS

    def evaluate() -> Score:
        score = trainer.score()
        shares = ", ".join(f"{share:.0%} at depth {depth}" for depth, share in enumerate(score.acceptance, start=1))
        job.reports.send(
            note=f"Step {trainer.steps:,}, on {corpus.tokens:,} tokens. Held-out acceptance: {shares or 'no answers'}."
        )
        return score

    def on_step() -> None:
        nonlocal next_evaluation
        progress.show(corpus.seconds + trainer.seconds, f"step {trainer.steps:,}")
        if next_evaluation <= trainer.seconds < 0.95 * seconds:  # any later, and the final one would repeat it
            next_evaluation += seconds / _EVALUATIONS
            evaluate()

    first_score = job.work / "first-score.json"  # a resumed run has only the partly trained head
    score = evaluate()
    if not first_score.exists():
        with storage.replacing(first_score) as partial:
            partial.write_text(json.dumps(score.tokens_per_pass))
    trainer.run(seconds, on_step)
    if not trainer.steps:
        raise Error(
            f"Writing the text took {corpus.seconds / 60:.2g} minutes, and left none to train. Give more --minutes."
        )
    return json.loads(first_score.read_text()), evaluate()


def _report_gain(before: float, after: Score, texts: int, reports: Reports) -> None:
    finding = (
        f"On {texts:,} held-out texts of your traffic, alone and at width 4, the head makes "
        f"{after.tokens_per_pass:.2f} tokens a pass"
    )
    if after.tokens_per_pass > before:
        reports.send(note=f"{finding}, up from {before:.2f}.")
    else:
        remedy = "Keep the old head, or give more traffic."
        reports.send(warning=f"{finding}, and it made {before:.2f} before. {remedy}")


def generation_share(weight_count: int) -> float:
    """The share of the time that generates data. The larger the model, the more the data is what limits its head."""
    return min(max(weight_count / (weight_count + 600e6), 0.55), 0.85)


def _tokens_per_second(teacher: Teacher) -> float:
    """The teacher's speed in the second of two passes. The first is slow, above all on a GPU."""
    teacher.start_batch(_TIMED_BATCH_SIZE, 2)
    for _ in range(2):
        start = time.perf_counter()
        logits = teacher.logits(teacher.forward([[token] for token in range(_TIMED_BATCH_SIZE)]))
        logits.max().item()  # waits for a GPU
    return _TIMED_BATCH_SIZE / (time.perf_counter() - start)


def _data_forecast(tokens: float, seconds: float, start: HeadFile | None, reused: HeadFile | None) -> str:
    """Says how much data the time will buy, and how good a head that makes."""
    rounded_tokens = float(f"{tokens:.2g}")
    note = f"In {seconds / 60:.3g} minutes the model will write about {rounded_tokens:,.0f} tokens. "
    if reused:
        return (
            f"{note}A trained head gains up to {_TRAINED_HEAD_CURVE[1]} tokens a pass each time that its text doubles."
        )
    doublings = math.log2(max(tokens, 1) / 16_000)
    if_new, if_trained = (
        min(max(base + gain * doublings, 1), _MAX_TOKENS_PER_PASS)
        for base, gain in (_NEW_HEAD_CURVE, _TRAINED_HEAD_CURVE)
    )
    expected = if_trained if start else if_new
    note += f"Other models' heads have made about {expected:.1f} tokens a pass of that, alone and at width 4."
    if if_trained > expected + 0.1:
        note += f" With `--from {_SUGGESTED_DONOR}` they made about {if_trained:.1f}."
    return note


def _speed_forecast(score: Score, head: Head, model_weights: int) -> str:
    """Says what speed to expect of the trained head."""
    if not len(score.ranks):
        return "No answer was held out, so the speed cannot be predicted. Measure it with `litert-executor bench`."
    head_weights = sum(tensor.numel() for tensor in (*head.parameters(), *head.buffers()))
    tokens = 1 + _OUT_OF_DOMAIN_SHARE * (score.tokens_per_pass - 1)
    speed = tokens / (_PASS_COST + _STEPS_PER_PASS * _HEAD_WEIGHT_COST * head_weights / model_weights)
    return (
        f"Alone and at width 4, the head makes {score.tokens_per_pass:.2f} tokens a pass on the held-out text. On "
        f"prompts of other kinds, expect {tokens:.2f} tokens a pass: "
        f"about {speed:.1f} times the speed of plain decoding, if four rows cost your CPU {_PASS_COST} times what one "
        "does. Old CPUs gain less. `litert-executor bench` measures it, and what the drafter 'auto' adds."
    )
