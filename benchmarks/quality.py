"""How often our quantized bundles and LiteRT-LM's pick the float model's top token, and how often our widths agree.

Every engine is fed the float model's own greedy answers, token by token, so one miss does not spoil the rest.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import litert_executor as lx
from benchmarks.answers import Logits, float_answers, our_logits
from benchmarks.exports import LITERT_LM, OURS, chosen_prompts, common_arguments, export
from litert_executor.backends.litert.device import Device, create_environment
from litert_executor.backends.litert.graph import IN_MEMORY, Graph
from litert_executor.bundle import contract
from litert_executor.bundle.container import read_sections
from litert_executor.executor.npu_executor import PlainExecutor


class _LiteRtLmGraph:
    """Drives the LiteRT-LM export's own signatures, since LiteRT-LM's API gives no logits."""

    def __init__(self, environment: Any, bundle: Path) -> None:
        with bundle.open("rb") as file:
            section = read_sections(file, bundle)[contract.MAIN]
            file.seek(section.begin)
            graph = Graph(Device.create(environment, "cpu", None), file.read(section.size), IN_MEMORY)
        self._prefill, self._decode = graph.bind("prefill_128"), graph.bind("decode")  # they share the cache

    def logits(self, prompt: Sequence[int], answer: Sequence[int]) -> Logits:
        for begin in range(0, len(prompt) - 1, 128):
            self._run(self._prefill, prompt[begin : min(begin + 128, len(prompt) - 1)], begin)
        rows = []
        for position, token in enumerate([prompt[-1], *answer[:-1]], start=len(prompt) - 1):
            self._run(self._decode, [token], position)
            rows.append(self._decode.outputs["logits"].fetch()[0, 0].copy())
        return np.stack(rows)

    @staticmethod
    def _run(signature: Any, tokens: Sequence[int], begin: int) -> None:
        rows, slots = signature.inputs["mask"].shape[-2:]
        positions = np.arange(begin, begin + rows)
        signature.inputs["tokens"].write(np.pad(tokens, (0, rows - len(tokens))))
        signature.inputs["input_pos"].write(positions)
        signature.inputs["mask"].write(np.where(np.arange(slots) <= positions[:, None], 0, contract.MASKED))
        signature.run()


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument(
        "--bundles", nargs="*", type=Path, default=[], help="more bundles of the model, such as int4 or compiled ones"
    )
    arguments = parser.parse_args()
    texts = [prompt.text for prompt in chosen_prompts(arguments.prompts, arguments.limit)]
    ours, theirs = (export(name, arguments.model, arguments.folder).bundle for name in (OURS, LITERT_LM))
    environment = create_environment()
    executor, exported = lx.NpuExecutor(environment, lx.Bundle.open(ours)), _LiteRtLmGraph(environment, theirs)

    others = {}
    for bundle in map(lx.Bundle.open, arguments.bundles):
        other = lx.NpuExecutor(environment, bundle, "npu" if bundle.manifest().soc else "cpu")
        others[f"{bundle.path.name} on the {other.accelerator.upper()}"] = other
    positions, agreed = 0, dict.fromkeys([OURS, LITERT_LM, *others], 0)
    plain_graphs = PlainExecutor(environment, lx.Bundle.open(ours))
    routes = {f"width {width}": (executor, width) for width in executor.widths[1:]}
    routes["one thread"] = lx.NpuExecutor(environment, lx.Bundle.open(ours), threads=1), executor.widths[1]
    same_bits, other_token = dict.fromkeys(routes, 0), 0
    for answer in tqdm(float_answers(arguments.model, texts), "Comparing"):
        plain = our_logits(executor, answer, 1)
        positions += len(answer.tokens)
        engines = {OURS: plain, LITERT_LM: exported.logits(answer.prompt, answer.tokens)}
        engines |= {name: our_logits(other, answer, 1) for name, other in others.items()}
        for name, logits in engines.items():
            agreed[name] += int((logits.argmax(-1) == answer.tokens).sum())
        for name, (one, width) in routes.items():
            same_bits[name] += int((our_logits(one, answer, width) == plain).all(axis=-1).sum())
        narrow, wide = (our_logits(plain_graphs, answer, width).argmax(-1) for width in executor.widths[:2])
        other_token += int((narrow != wide).sum())

    print(f"{arguments.model}, int8, {len(texts)} prompts, {positions:,} positions")
    for name, count in agreed.items():
        print(f"{name} picks the float model's top token at {count / positions:.1%}")
    for name, count in same_bits.items():
        print(f"{name} gives the very logits of width 1 at {count:,} positions")
    print(f"In plain graphs, the two narrowest widths pick different tokens at {other_token / positions:.1%}")


if __name__ == "__main__":
    main()
