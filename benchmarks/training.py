"""Tokens per pass of a head alone against the minutes that it was trained for.

Runs start from the head that ships for --model. The shortest is repeated from nothing.
Each model writes its text once, and a shorter run takes the first batches of it. Minutes are one thread's processor
time, so other work on the machine does not count. A stopped run resumes, and the heads stay in the folder.
"""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch

import litert_executor as lx
from benchmarks import replay
from benchmarks.exports import OURS, chosen_prompts, common_arguments, export
from benchmarks.reporting import print_row
from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.source import find_checkpoint
from converters.reports import Reports
from converters.training import forecast
from converters.training.authoring import Authoring
from converters.training.corpus import Corpus
from converters.training.fitting import Fitting
from converters.training.grafting import Donor
from converters.training.reads import choose_reads
from converters.training.subject import LONGEST_TEXT, Subject
from drafters.head_file import HeadFile, read_head
from litert_executor.store import storage

_CPU = torch.device("cpu")
_NOTHING = "nothing"


class Course:
    """One model's text, heads and recorded answers."""

    def __init__(self, model: str, folder: Path) -> None:
        self.model, self._bundles, self.folder = model, folder, folder / "training" / Path(model).name
        self.folder.mkdir(parents=True, exist_ok=True)
        self._checkpoint = Checkpoint.open(find_checkpoint(model), LONGEST_TEXT)
        self._subject, self.reads = Subject(self._checkpoint, model), choose_reads(self._checkpoint)
        self._share = forecast.writing_share(self._subject.weights)

    def write(self, minutes: float) -> None:
        if (corpus := Corpus(self.folder)).seconds < 0.9 * (seconds := 60 * minutes * self._share):
            subject, reports = self._subject, Reports(sys.stderr)
            teacher = subject.teacher(self._checkpoint, _CPU, reports)
            with mock.patch("time.monotonic", time.process_time):
                authoring = Authoring(teacher, subject.scripts, [], self.reads, subject.longest)
                authoring.fill(corpus, seconds, lambda *progress: None, reports)

    def train(self, batches: int, start: str) -> Path:
        """The head after that many batches of text. Beside it lie its minutes, tokens and steps."""
        path, subject = self.folder / f"{batches}-from-{Path(start).name}.safetensors", self._subject
        if path.exists():
            return path
        with storage.scratch_folder(path) as part, mock.patch("time.monotonic", time.process_time):
            for file in sorted(self.folder.glob("text-*"))[:batches]:
                (part / file.name).symlink_to(file.absolute())
            corpus, begun, is_new = Corpus(part), time.process_time(), start == _NOTHING
            head = subject.first_head(None if is_new else Donor.of(read_head(start)), self.reads, corpus)
            fitting = Fitting(head, subject.borrowed, corpus, part / "saved", _CPU, is_new=is_new)
            fitting.run(corpus.seconds * (1 - self._share) / self._share, lambda: None)
            figures = [(corpus.seconds + time.process_time() - begun) / 60, corpus.tokens, fitting.steps]
            path.with_suffix(".json").write_text(json.dumps([*figures, fitting.score().tokens_per_pass]))
        subject.stored(head).write(path)
        return path

    def recording_path(self, text: str) -> Path:
        return self.folder / f"answer-{storage.short_hash(text)}.safetensors"

    def measure(self, head_file: Path, texts: Sequence[str]) -> float:
        if missing := [text for text in texts if not self.recording_path(text).exists()]:
            with lx.load(export(OURS, self.model, self._bundles).bundle) as llm:
                for text in missing:
                    recording = replay.record(llm, llm.generate(text, max_tokens=128), self.reads)
                    safetensors.torch.save_file(recording, self.recording_path(text))
        recordings = [safetensors.torch.load_file(self.recording_path(text)) for text in texts]
        return replay.tokens_per_pass(
            self._subject.opened(HeadFile.read(head_file)), self._subject.borrowed, recordings
        )


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument(
        "--course",
        nargs=3,
        action="append",
        required=True,
        metavar=("MODEL", "MINUTES", "BATCHES"),
        help="the longest run, and the batches of text in each, such as 1,2,5",
    )
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    texts = [prompt.text for prompt in chosen_prompts(arguments.prompts, arguments.limit)]
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    curves: dict[tuple[str, str], list[tuple[float, float]]] = {}
    print_row(
        "Model", "From", "Minutes", "Tokens of text", "Steps", "Tokens per pass: foretold", "measured", heading=True
    )
    for model, longest, counts in arguments.course:
        (course := Course(model, arguments.folder)).write(float(longest))
        sizes = [int(count) for count in counts.split(",")]
        for start, chosen in ((arguments.model, sizes), (_NOTHING, [min(sizes)])):
            for batches in chosen:
                rate = course.measure(path := course.train(batches, start), texts)
                minutes, tokens, steps, foretold = json.loads(path.with_suffix(".json").read_text())
                curves.setdefault((Path(model).name, Path(start).name), []).append((minutes, rate))
                print_row(
                    Path(model).name,
                    Path(start).name,
                    f"{minutes:.0f}",
                    f"{tokens:,}",
                    str(steps),
                    f"{foretold:.2f}",
                    f"{rate:.2f}",
                )
    if arguments.plot:
        _plot(curves, arguments.plot)


def _plot(curves: dict[tuple[str, str], list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes, models = (
        (figure := Figure((7, 4), layout="constrained")).subplots(),
        list(dict.fromkeys(m for m, _ in curves)),
    )
    for (model, start), points in curves.items():
        style = f"C{models.index(model)}{'x' if start == _NOTHING else 'o-'}"
        axes.semilogx(*zip(*points, strict=True), style, base=2, label=f"{model}, from {start}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Minutes of one core", ylabel="Tokens per pass, the head alone at width 4", ylim=(1, None))
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
