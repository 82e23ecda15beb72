"""Tool calls on real weights: whether they are valid, how often the right tool is picked, and what drafts gain."""

import collections
import copy
import re
from collections.abc import Sequence

import jsonschema
import torch
import transformers
from tqdm import tqdm

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row
from benchmarks.tool_requests import REQUESTS
from litert_executor.engine.snapshot import shared_length
from litert_executor.text.tools import checked_tools

_NAME_TOKENS = 20  # enough for transformers to show which tool it picks


def main() -> None:
    parser = common_arguments(__doc__, prompts=False)
    parser.set_defaults(model="ibm-granite/granite-4.0-350m")
    arguments, counts, prompts = parser.parse_args(), collections.Counter[str](), []
    cases = [(tool, number, text.strip()) for tool, (number, texts) in REQUESTS.items() for text in texts.split("|")]
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in checked_tools(list(REQUESTS))}
    with lx.load(export(OURS, arguments.model, arguments.folder).bundle) as llm:
        for tool, number, text in tqdm(cases, "Ours"):
            result = (chat := llm.conversation(tools=list(REQUESTS))).send(text, max_tokens=128)
            prompts.append(result.prompt_tokens)
            calls = result.tool_calls
            counts["opened"] += result.text.count("<tool_call>")
            counts["valid"] += sum(
                jsonschema.Draft202012Validator(schemas[c["name"]]).is_valid(c["arguments"]) for c in calls
            )
            counts["right"] += [call["name"] for call in calls[:1]] == [tool.__name__]
            if calls:
                counts.update(tokens=result.stats.decode_tokens, passes=result.stats.decode_passes)
                answer = chat.send(lx.run_tools(list(REQUESTS), calls), max_tokens=128)
                if calls[0]["name"] == tool.__name__:
                    counts["shown"] += str(number) in llm.detokenize(answer.prompt_tokens[len(result.prompt_tokens) :])
                    counts["quoted"] += str(number) in answer.content
    picked = _picked_in_float(arguments.model, prompts)
    print_row(f"Of {len(cases)} requests", "", heading=True)
    print_row("Calls that opened, and those that are valid", f"{counts['opened']}, {counts['valid']}")
    print_row("The right tool", str(counts["right"]))
    print_row(
        "The right tool, by transformers in float",
        str(sum(a == b[0].__name__ for a, b in zip(picked, cases, strict=True))),
    )
    print_row(
        "Its result is in the next prompt, and its number in the answer", f"{counts['shown']}, {counts['quoted']}"
    )
    print_row("Tokens per pass in replies with calls", f"{counts['tokens'] / counts['passes']:.2f}")


@torch.inference_mode()
def _picked_in_float(name: str, prompts: Sequence[list[int]]) -> list[str | None]:
    """The first tool that transformers calls for each prompt. The part that all prompts share is run once."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, picked = transformers.AutoTokenizer.from_pretrained(name), []
    shared = min(shared_length(prompts[0], prompt) for prompt in prompts)
    start = model(torch.tensor([prompts[0][:shared]]), logits_to_keep=1).past_key_values
    for prompt in tqdm(prompts, "transformers"):
        cache, new, tokens = copy.deepcopy(start), prompt[shared:], list[int]()
        while len(tokens) < _NAME_TOKENS and not (found := re.search(r'"name": "(\w+)"', tokenizer.decode(tokens))):
            new = [int(model(torch.tensor([new]), cache=cache, logits_to_keep=1).logits.argmax())]
            tokens += new
        picked.append(found[1] if found else None)
    return picked


if __name__ == "__main__":
    main()
