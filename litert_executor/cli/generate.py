"""Stream a model's answer to a prompt, or answer a file of prompts."""

import argparse
from typing import Any

from litert_executor.cli import batch, flags
from litert_executor.cli.terminal import show_reply
from litert_executor.engine.options import GenerateOptions
from litert_executor.errors import Error
from litert_executor.store.prompt_files import STDIN, read_json, read_text
from litert_executor.text.image_parts import user_message
from litert_executor.text.messages import checked_messages
from litert_executor.text.prompt import Prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="the text, or - to read it from stdin")
    parser.add_argument(
        "--image", metavar="FILE", action="append", default=[], help="goes before the prompt; repeatable"
    )
    parser.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file")
    parser.add_argument("--messages", metavar="FILE", help="read a JSON list of messages, in place of a prompt")
    parser.add_argument("--batch", metavar="FILE", help='answer JSON lines, each with "prompt" or "messages"; needs -o')
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the JSON lines that --batch writes; an unfinished file is resumed"
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the result as one JSON object")
    output.add_argument("--show-drafts", action="store_true", help="colour each token by the drafter that proposed it")
    flags.add_options(parser, GenerateOptions)


def run(arguments: argparse.Namespace) -> None:
    options = flags.given_options(arguments, GenerateOptions)
    GenerateOptions.of(options)  # refuses a bad one before the model loads
    sources = [arguments.prompt, arguments.prompt_file, arguments.messages, arguments.batch]
    if sum(source is not None for source in sources) != 1:
        raise Error(
            "Give exactly one prompt: as an argument, with --prompt-file or --messages, or as - to read stdin. "
            "Or give a file of them with --batch, and no other."
        )
    if arguments.image and (arguments.messages is not None or arguments.batch is not None):
        raise Error('--image goes with a prompt. In a file, give a message the part {"type": "image", "image": PATH}.')
    if arguments.batch is None:
        _answer_one(arguments, options)
    else:
        batch.run(arguments, options)


def _answer_one(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    if arguments.output is not None:
        raise Error("-o is for the answers of --batch. To save one answer, redirect stdout with >.")
    if "logprobs" in options and not arguments.json:
        raise Error("--logprobs are shown only in the JSON object. Add --json.")
    prompt = _read_prompt(arguments)
    with flags.load_model(arguments) as model:
        if arguments.json:
            flags.print_json(model.generate(prompt, **options))
        else:
            show_reply(model.stream(prompt, **options), show_drafts=arguments.show_drafts)


def _read_prompt(arguments: argparse.Namespace) -> Prompt:
    if arguments.messages is not None:
        return flags.checked_chat(read_json(arguments.messages), arguments.messages)
    text = arguments.prompt
    if text is None or text == STDIN:
        # A file's last line end is the editor's, not the prompt's.
        text = read_text(text or arguments.prompt_file).removesuffix("\n")
    if not text:
        raise Error("The prompt is empty. Give some text.")
    return checked_messages([user_message(arguments.image, text)]) if arguments.image else text
