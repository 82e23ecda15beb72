"""The benchmark of a model that takes images: its speed beside llama.cpp's, and what int8 costs after an image."""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import litert_executor as lx
from benchmarks import exports, prompts
from benchmarks.harness import Benchmark, Record, Row, Run, median
from benchmarks.speed import best_settings, number
from benchmarks.worker import LLAMA, OURS, Contestant
from litert_executor.api.loading import language_of
from litert_executor.text.image_parts import user_message
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt

_SIZE = (1600, 400)  # a strip, which SmolVLM cuts into four tiles
_QUESTIONS = ("Describe this image in detail.", "What colour is the house?")
_CONTEXT = 1024


class Images(Benchmark):
    """From an image to the first token, a second question about it, decoding, and int8's distance from float."""

    model_flags: ClassVar = Benchmark.model_flags | {"model": "HuggingFaceTB/SmolVLM-256M-Instruct"}
    flags: ClassVar = {
        "llama_converter": None,
        "flash_attention": "both",
        "prompts": None,
        "characters": 400,
        "count": 2,
        "max_tokens": 64,
        "rounds": 2,
    }

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        files = [arguments.folder / f"drawn-{seed}.png" for seed in range(arguments.count)]
        arguments.folder.mkdir(parents=True, exist_ok=True)
        for seed, file in enumerate(files):
            drawn_picture(seed).save(file)
        bundle = exports.our_bundle(arguments)
        contestants = {name: Contestant(OURS, bundle, {"options": {"drafter": name}}) for name in ("none", "auto")}
        model, projector = _gguf_files(arguments)
        contestants |= exports.llama_settings(arguments, model, _CONTEXT, projector=str(projector.absolute()))
        jobs = [
            {"image": str(file.absolute()), "questions": _QUESTIONS, "max_tokens": arguments.max_tokens}
            for file in files
        ]
        return {
            "distance": run.step("Distance", lambda: _distances(arguments, bundle, files)),
            "rounds": run.take_turns("Images", contestants, "answer_about", jobs),
        }

    def rows(self, record: Record) -> list[Row]:
        rounds = record.samples["rounds"]
        distance = record.samples["distance"]
        peer = best_settings(rounds, "prefill_seconds")[LLAMA]
        ours, theirs = (median(rounds, label, "prefill_seconds", per="images") for label in ("none", peer))
        rows = [_row("From an image to the first token, seconds", ours, theirs, theirs / ours)]
        tokens = [median(rounds, label, "prompt_tokens", per="images") for label in ("none", peer)]
        rows.append({"Figure": "Tokens in that prompt", "Ours": f"{tokens[0]:.0f}", LLAMA: f"{tokens[1]:.0f}"})
        again = {
            name: median(rounds, "none", f"second_{name}", per="images") for name in ("seconds", "tiles", "tokens")
        }
        second = f"{again['seconds']:.2f} s; {again['tiles']:.0f} tiles encoded, {again['tokens']:.0f} tokens prefilled"
        rows.append({"Figure": "To the first token of a second question", "Ours": second})
        theirs = max(
            median(rounds, label, "decode_tokens", per="decode_seconds") for label in rounds[0] if LLAMA in label
        )
        for drafter in ("none", "auto"):
            ours = median(rounds, drafter, "decode_tokens", per="decode_seconds")
            rows.append(_row(f'Decoding with `"{drafter}"`, tokens/s', ours, theirs, ours / theirs))
        for name, (divergence, positions) in distance.items():
            rows.append({"Figure": f"Mean KL from float, {name}", "Ours": f"{divergence:.4f}, on {positions} tokens"})
        return rows


def drawn_picture(seed: int) -> Any:
    """A landscape with a house and trees."""
    from PIL import Image, ImageDraw

    chance = np.random.default_rng(seed)
    image = Image.new("RGB", _SIZE, "skyblue")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 280, *_SIZE), fill="yellowgreen")
    sun, house, *trees = chance.permutation(range(100, 1500, 280))
    pen.circle((sun, 80), 50, fill="gold")
    pen.rectangle((house, 190, house + 200, 330), fill=("red", "white", "orange")[seed % 3])
    pen.polygon([(house - 20, 190), (house + 100, 100), (house + 220, 190)], fill="dimgray")
    pen.rectangle((house + 80, 250, house + 120, 330), fill="saddlebrown")
    for tree in trees:
        pen.rectangle((tree + 60, 220, tree + 85, 340), fill="saddlebrown")
        pen.circle((tree + 72, 180), 70, fill="darkgreen")
    return image


def _row(title: str, ours: float, theirs: float, ratio: float) -> Row:
    return {"Figure": title, "Ours": number(ours), LLAMA: number(theirs), "As fast": f"{ratio:.2f}×"}


def _gguf_files(arguments: argparse.Namespace) -> tuple[Path, Path]:
    """The model and its vision encoder, both in Q8_0 by llama.cpp's own converter."""
    stem = Path(arguments.model).name
    model, projector = (arguments.folder / f"{prefix}{stem}-Q8_0.gguf" for prefix in ("", "mmproj-"))
    for path, flags in ((model, []), (projector, ["--mmproj"])):
        if not path.exists():
            if arguments.llama_converter is None:
                sys.exit(f"There is no {path} yet. Give llama.cpp's convert_hf_to_gguf.py as --llama-converter.")
            partial = path.with_suffix(".partial")
            command = [sys.executable, arguments.llama_converter, exports.checkpoint_folder(arguments.model), *flags]
            subprocess.run([*command, "--outtype", "q8_0", "--outfile", partial], check=True)
            partial.rename(path)
    return model, projector


def _distances(arguments: argparse.Namespace, bundle: Path, files: list[Path]) -> dict[str, tuple[float, int]]:
    """The mean KL divergence along transformers' own greedy answers, and how many positions those have."""
    import torch
    import transformers

    from converters.quantize.distance import Distance

    folder = exports.checkpoint_folder(arguments.model)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    language = language_of(lx.Bundle.open(bundle))
    questions = {
        "after an image": [user_message([str(file)], _QUESTIONS[0]) for file in files],
        "on text alone": [user_message([], text) for text in prompts.questions(arguments)],
    }
    found = {}
    with lx.load(bundle, threads=arguments.threads) as llm:
        for name, messages in questions.items():
            expected, ours = [], []
            for message in messages:
                options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
                inputs = processor.apply_chat_template([message], **options)
                settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
                answer = model.generate(**inputs, max_new_tokens=arguments.max_tokens, **settings)
                prompt = encode_prompt(
                    [message],
                    language.tokenizer,
                    language.template,
                    PromptOptions(),
                    context=_CONTEXT,
                    images=language.images,
                )
                llm.executor.truncate(0)
                pieces = [prompt, *answer.sequences[0, len(prompt) : -1, None].tolist()]
                ours += [torch.tensor(llm.executor.prefill(piece)) for piece in pieces]
                expected += answer.logits
            found[name] = Distance.between(torch.cat(expected), torch.stack(ours)).divergence, len(ours)
    return found
