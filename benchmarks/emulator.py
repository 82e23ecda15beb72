"""How near bundles for an NPU come to the float model: compiled ones on Qualcomm's emulator, and others on the CPU.

Each is fed the float model's own greedy answers to prompts of one prefill pass. The emulator takes minutes for each.
"""

from pathlib import Path

import numpy as np
import torch
import transformers
from tqdm import tqdm

import litert_executor as lx
from benchmarks.answers import float_answers, our_logits
from benchmarks.exports import chosen_prompts, common_arguments
from benchmarks.reporting import print_row
from converters.quantize.distance import Distance

_LONGEST_PROMPT = 64  # tokens


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--answers", type=int, default=6, help="of up to 64 tokens (default: 6)")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)

    def is_short(text: str) -> bool:
        tokens = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        return len(tokens["input_ids"]) <= _LONGEST_PROMPT

    texts = [prompt.text for prompt in chosen_prompts(arguments.prompts, arguments.limit) if is_short(prompt.text)]
    answers = float_answers(arguments.model, texts[:: max(len(texts) // arguments.answers, 1)][: arguments.answers])
    expected = torch.from_numpy(np.concatenate([answer.logits for answer in answers]))
    print(f"{arguments.model}, {len(answers)} prompts, {len(expected)} positions\n")
    print_row("Bundle", "Ran on", "Mean KL from float", "Same top token", heading=True)
    for path in arguments.bundles:
        with lx.load(path, "npu-emulator" if lx.Bundle.open(path).manifest().soc else "cpu") as llm:
            executor = llm.executor
            found = [our_logits(executor, answer, executor.widths[-1]) for answer in tqdm(answers, path.name)]
        divergence, agreement = Distance.between(expected, torch.from_numpy(np.concatenate(found)))
        print_row(path.name, executor.accelerator, f"{divergence:.4f}", f"{agreement:.1%}")


if __name__ == "__main__":
    main()
