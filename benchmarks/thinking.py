"""A thinking model's replies with thinking on, off, within a budget, and before a schema's answer."""

from typing import Any

import litert_executor as lx
from benchmarks.exports import OURS, common_arguments, export
from benchmarks.reporting import print_row

_QUESTION = "What is 17 times 6? Answer briefly."
_CASES: dict[str, dict[str, Any]] = {
    "`thinking=True`": {"thinking": True},
    "`thinking=False`": {"thinking": False},
    "`thinking_budget=32`": {"thinking_budget": 32},
    "The same, with an integer as `json_schema`": {"thinking_budget": 32, "json_schema": {"type": "integer"}},
}


def main() -> None:
    parser = common_arguments(__doc__, prompts=False)
    parser.set_defaults(model="HuggingFaceTB/SmolLM3-3B")
    arguments = parser.parse_args()
    bundle = arguments.model
    if not bundle.endswith(".litertlm"):
        bundle = export(OURS, arguments.model, arguments.folder).bundle
    print_row(_QUESTION, "Tokens of thought", "Tokens in all", "Ending", "Content", heading=True)
    with lx.load(bundle) as llm:
        for case, options in _CASES.items():
            result = llm.generate(
                [{"role": "system", "content": "Be brief."}, {"role": "user", "content": _QUESTION}],
                max_tokens=512,
                **options,
            )
            thought = len(llm.tokenize(result.reasoning, raw=True))
            print_row(case, str(thought), str(len(result.tokens)), result.finish_reason, repr(result.content))


if __name__ == "__main__":
    main()
