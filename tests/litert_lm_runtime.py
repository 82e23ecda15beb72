"""LiteRT-LM's NPU executor, on its CPU simulation."""

import litert_lm


def npu_engine(bundle, **options):
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    return litert_lm.Engine(str(bundle), backend=litert_lm.Backend.NPU(litert_dispatch_lib_dir=""), **options)


def speculation(is_on):
    mode = litert_lm.SpeculativeDecodingMode.ON if is_on else litert_lm.SpeculativeDecodingMode.OFF
    return litert_lm.SpeculativeDecodingConfig(mode)


def litert_lm_reply(engine, message, max_tokens):
    """The reply, and the number of tokens in the prompt if the engine counts them."""
    greedy = litert_lm.SamplerConfig(top_k=1)
    with engine.create_conversation(max_output_tokens=max_tokens, sampler_config=greedy) as conversation:
        reply = str(conversation.send_message(message))
        return reply, conversation.get_benchmark_info().last_prefill_token_count


def litert_lm_sequel(engine, text, max_tokens):
    """What follows a text that goes through no template."""
    settings = {"max_output_tokens": max_tokens, "sampler_config": litert_lm.SamplerConfig(top_k=1)}
    with engine.create_session(apply_prompt_template=False, **settings) as session:
        session.run_prefill([text])
        return session.run_decode().texts[0]
