"""LiteRT-LM goes through a call, its result and a further turn, with templates that drop their earlier thoughts."""

import litert_lm
import pytest

from converters.packing.litert_lm_template import template_caveats
from tests.converters.test_prompts_in_litert_lm import make_bundle  # noqa: F401 - a fixture
from tests.litert_lm_runtime import npu_engine

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:"
    "{% set is_past = messages[loop.index :] | selectattr('role', 'eq', 'user') | list %}"
    "{% if m.role == 'assistant' and not is_past and CONDITION %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
RESULT = {"role": "tool", "content": [{"type": "tool_response", "name": "f", "response": "1"}]}


@pytest.mark.parametrize("condition", ["m.reasoning_content", "true"], ids=["as LFM2.5", "as Qwen3.5"])
def test_conversation_goes_on_with_thoughts_and_without(make_bundle, condition):  # noqa: F811
    source = TEMPLATE.replace("CONDITION", condition)
    replies = [thought + answer for thought in ("", "<think>t</think>") for answer in ("<tool_call>", "Yes")]
    bundle, tokenizer = make_bundle(source, tokens=replies)
    with npu_engine(bundle) as engine:
        for call, answer in (replies[:2], replies[2:]):
            with engine.create_conversation(max_output_tokens=1) as chat:
                for message, reply in [("?", call), (RESULT, answer), ("?", answer)]:
                    others = [token for token in range(320) if token != tokenizer.convert_tokens_to_ids(reply)]
                    found = chat.send_message(message, suppress_tokens_config=litert_lm.SuppressTokensConfig(others))
                    assert found["content"][0]["text"] == reply.removeprefix("<think>t</think>")
    (warning,) = template_caveats(source, {})
    assert "does not see its thought again" in warning
