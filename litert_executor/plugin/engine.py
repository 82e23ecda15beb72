"""The plugin's `Engine`: `litert_lm`'s interface, for any model that `lx.load` takes."""

import contextlib
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import litert_lm

from litert_executor import checks
from litert_executor.api.loading import load_engine
from litert_executor.bundle.options import MIN_CONTEXT
from litert_executor.engine import engine as ours
from litert_executor.errors import OptionError
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.executor.tree import integers
from litert_executor.images.files import MAX_IMAGES
from litert_executor.plugin.configs import sampling_options, speculates
from litert_executor.plugin.conversation import Conversation
from litert_executor.plugin.errors import PluginError, as_runtime_errors, check_types, refuse
from litert_executor.plugin.replies import ReplyState
from litert_executor.plugin.session import Session
from litert_executor.store import storage
from litert_executor.text.litert_lm.metadata import reasoning_channel
from litert_executor.text.litert_lm.model_types import type_settings
from litert_executor.text.litert_lm.template import THOUGHT_CHANNEL
from litert_executor.text.prompt import check_size

_CALLER = 3  # the stacklevel of a public method's caller, beyond the decorator
_CALLS_ONLY = 2  # CONSTRAINT_MODE_FUNCTION_CALL_ONLY
_NO_CACHE = (":nocache", ":memory")  # LiteRT-LM's values of cache_dir that name no folder
_UNSUPPORTED = {  # settings that are refused if they are set at all, and why
    "max_vision_tokens_per_image": "gives an image as many tokens as its bundle says",
    "audio_backend": "takes no audio",
    "activation_data_type": "keeps activations as the bundle has them",
    "use_ringbuffers_local_attention": "has no ring buffers",
    "enable_ynnpack": "runs on XNNPACK",
    "enable_debugger": "has no debugger",
}


class Engine(litert_lm.AbstractEngine):  # type: ignore[misc]
    """Takes the arguments of `litert_lm.Engine`. docs/plugin.md lists where it differs."""

    @as_runtime_errors()
    def __init__(
        self,
        model_path: Any,
        backend: Any = None,
        max_num_tokens: int | None = None,
        max_num_images: int | None = None,
        cache_dir: str | None = None,
        vision_backend: Any = None,
        audio_backend: Any = None,
        lora_rank_config: Any = None,
        activation_data_type: Any = None,
        enable_benchmark: bool = False,  # the figures cost nothing, so they are always kept
        use_ringbuffers_local_attention: bool | None = None,
        enable_ynnpack: bool | None = None,
        max_vision_tokens_per_image: int | None = None,
        selected_signatures: Any = None,
        enable_debugger: bool | None = None,
        **settings: Any,
    ) -> None:
        backend = backend or litert_lm.Backend.CPU()
        if isinstance(backend, type):
            message = f"A class as the backend is deprecated in litert_lm. Pass Backend.{backend.__name__}()."
            warnings.warn(message, DeprecationWarning, stacklevel=_CALLER)
            backend = backend()
        if not isinstance(backend, litert_lm.Backend):
            raise PluginError(f"backend must be a Backend, such as Backend.CPU(), not {backend!r}.")
        super().__init__(
            model_path=model_path,
            backend=backend,
            max_num_tokens=max_num_tokens,
            max_num_images=max_num_images,
            cache_dir=cache_dir,
            vision_backend=vision_backend,
            audio_backend=audio_backend,
            lora_rank_config=lora_rank_config,
            activation_data_type=activation_data_type,
            use_ringbuffers_local_attention=use_ringbuffers_local_attention,
            enable_ynnpack=enable_ynnpack,
            max_vision_tokens_per_image=max_vision_tokens_per_image,
            selected_signatures=selected_signatures,
            enable_debugger=enable_debugger,
            **settings,
        )
        _warn_of_switch(self.enable_speculative_decoding)
        self._refuse_unsupported_settings()
        self._speculates = speculates(self.speculative_decoding_config, self.enable_speculative_decoding, default=True)
        if max_num_tokens is not None:
            checks.whole_number("max_num_tokens", max_num_tokens, 1)

        start = time.perf_counter()
        with _caching_in(cache_dir):
            self._engine = _load(model_path, backend, max_num_tokens)
        self._check_image_settings(backend)
        assert isinstance(self._engine.executor, NpuExecutor)
        self._metadata = self._engine.executor.bundle.metadata()
        self._load_seconds = time.perf_counter() - start
        self._context = max_num_tokens or self._engine.executor.context

    @as_runtime_errors()
    def create_conversation(
        self,
        *,
        sampler_config: Any = None,
        max_output_tokens: int | None = None,
        lora_config: Any = None,
        enable_speculative_decoding: bool | None = None,
        speculative_decoding_config: Any = None,
        visual_token_budget: int | None = None,
        system_message: str | None = None,
        filter_channel_content_from_kv_cache: bool | None = None,
        constrained_decoding_config: Any = None,  # a response_format works without it
        **settings: Any,
    ) -> Conversation:
        refuse("gives an image as many tokens as its bundle says", visual_token_budget=visual_token_budget)
        _warn_of_switch(enable_speculative_decoding)
        drafts = speculates(speculative_decoding_config, enable_speculative_decoding, default=self._speculates)
        replies = self._reply_state(sampler_config, max_output_tokens, lora_config, drafts)
        settings |= {
            "sampler_config": sampler_config,
            "max_output_tokens": max_output_tokens,
            "lora_config": lora_config,
        }
        check_types(constrained_decoding_config=(constrained_decoding_config, litert_lm.ConstrainedDecodingConfig))
        is_constrained = bool(constrained_decoding_config and constrained_decoding_config.enable)
        channel = reasoning_channel(self._metadata)
        return Conversation(
            self._engine,
            replies,
            system_message,
            channel=channel.channel_name if channel else THOUGHT_CHANNEL,
            keeps_thoughts=not filter_channel_content_from_kv_cache,
            must_call=is_constrained and type_settings(self._metadata).get("constraint_mode") == _CALLS_ONLY,
            constrained_decoding_config=constrained_decoding_config,
            **settings,
        )

    @as_runtime_errors()
    def create_session(
        self,
        *,
        apply_prompt_template: bool = True,
        sampler_config: Any = None,
        max_output_tokens: int | None = None,
        lora_config: Any = None,
        enable_speculative_decoding: bool | None = None,
        speculative_decoding_config: Any = None,
    ) -> Session:
        _warn_of_switch(enable_speculative_decoding)
        drafts = speculates(speculative_decoding_config, enable_speculative_decoding, default=self._speculates)
        replies = self._reply_state(sampler_config, max_output_tokens, lora_config, drafts)
        if not apply_prompt_template:
            return Session(self._engine, replies)
        affixes = self._metadata.prompt_templates  # as in LiteRT-LM, a Jinja template does not count
        return Session(self._engine, replies, affixes.user.prefix, affixes.user.suffix + affixes.model.prefix)

    @property
    def bos_token_id(self) -> int | None:
        return next(iter(self._engine.language.tokenizer.encode("", add_start=True)), None)

    @property
    def eos_token_ids(self) -> list[list[int]]:
        return [[token] for token in sorted(self._engine.language.stop_tokens)]

    @as_runtime_errors()
    def tokenize(self, text: str) -> list[int]:
        self._engine.executor.check_open()
        if not isinstance(text, str):
            raise PluginError(f"tokenize takes a string, not {type(text).__name__}.")
        check_size(len(text), self._engine.executor.context)
        return self._engine.language.tokenizer.encode(text, add_start=False)

    @as_runtime_errors()
    def detokenize(self, token_ids: list[int]) -> str:
        self._engine.executor.check_open()
        tokens = integers(token_ids, "Token ids")
        self._engine.executor.check_vocabulary(tokens, "token_ids")
        return self._engine.language.tokenizer.decode(tokens, with_special=True)

    def close(self) -> None:
        self._engine.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reply_state(self, sampler: Any, max_tokens: int | None, lora: Any, drafts: bool) -> ReplyState:
        self._engine.executor.check_open()
        check_types(lora_config=(lora, litert_lm.LoraConfig))
        refuse("has no LoRA", lora_config=lora and (lora.lora_path or lora.audio_lora_path))
        options = sampling_options(sampler, self._metadata.sampler_params) | {"drafter": "auto" if drafts else "none"}
        return ReplyState(options, max_tokens, self._context, self._load_seconds)

    def _check_image_settings(self, backend: Any) -> None:
        """Images need neither setting, since the encoder is loaded when the first one comes."""
        if self.vision_backend is not None and not self._engine.language.images:
            raise PluginError("This model takes no images, so vision_backend cannot be set. Leave it out.")
        if self.vision_backend is not None and type(self.vision_backend) is not type(backend):
            raise PluginError("The vision encoder runs where the model does. Give vision_backend the same backend.")
        if self.max_num_images is not None:
            checks.whole_number("max_num_images", self.max_num_images, 0, MAX_IMAGES)

    def _refuse_unsupported_settings(self) -> None:
        for name, reason in _UNSUPPORTED.items():
            refuse(reason, **{name: getattr(self, name)})
        ranks = self.lora_rank_config
        refuse("has no LoRA", lora_rank_config=ranks and (ranks.lora_rank or ranks.audio_lora_rank))
        refuse("chooses its own signatures", selected_signatures=self.selected_signatures is not None)
        steps_per_sync = getattr(self.backend, "gpu_decode_steps_per_sync", None)
        refuse("waits for the GPU after every pass", gpu_decode_steps_per_sync=steps_per_sync not in (None, 1))


def _warn_of_switch(enable_speculative_decoding: bool | None) -> None:
    if enable_speculative_decoding is not None:
        message = "enable_speculative_decoding is deprecated in litert_lm. Set a speculative_decoding_config's mode."
        warnings.warn(message, DeprecationWarning, stacklevel=_CALLER + 1)


@contextlib.contextmanager
def _caching_in(cache_dir: str | None) -> Iterator[None]:
    """Chooses the cache folder for a load. A loaded model no longer needs its files."""
    with contextlib.ExitStack() as stack:
        if cache_dir in _NO_CACHE:
            temporary = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            stack.enter_context(storage.using_cache_folder(Path(temporary)))
        elif cache_dir:
            stack.enter_context(storage.using_cache_folder(checks.path("cache_dir", cache_dir)))
        yield


def _load(model: Any, backend: Any, max_num_tokens: int | None) -> ours.Engine:
    """Loads an engine whose context holds at least `max_num_tokens`."""
    dispatch = getattr(backend, "litert_dispatch_lib_dir", None)
    accelerator = "cpu" if dispatch == "" else backend.get_name()  # an empty folder asks LiteRT-LM for its simulation
    threads = getattr(backend, "thread_count", None)
    context = max_num_tokens and max(max_num_tokens, MIN_CONTEXT)
    try:
        return load_engine(
            model, accelerator, threads, dispatch_library=dispatch or None, converting={"context": context}
        )
    except OptionError as error:
        if error.option != "context":
            raise
        raise PluginError(f"max_num_tokens={max_num_tokens} cannot be used. {error}") from None
