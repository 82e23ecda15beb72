"""Records a golden, and runs every check on a bundle, in an order that finds a fault where it starts."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from litert_executor import checks
from litert_executor.api.loading import language_of, runnable
from litert_executor.backends.litert.device import EMULATOR, NPUS, Device
from litert_executor.backends.placement import check_machine, label_of, listed
from litert_executor.bundle import conformance, contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role
from litert_executor.bundle.manifest import Manifest
from litert_executor.check import decoding, dumps, images, signatures
from litert_executor.check.golden import SKETCH_SIZE, Comparator, Golden, concatenate, sketch_guesses, tolerance_for
from litert_executor.check.report import Case, Report
from litert_executor.check.signatures import SignatureRunner
from litert_executor.errors import Error
from litert_executor.executor.executor import Executor
from litert_executor.executor.npu_executor import GraphSizedExecutor, NpuExecutor, PlainExecutor, is_for_fusing
from litert_executor.executor.tree import DraftTree
from litert_executor.graph import outline
from litert_executor.graph.compatibility import check_runnable
from litert_executor.store.prompt_files import BUILT_IN, read_prompts
from litert_executor.text.language import Language
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt

STATIC_CHECKS = ("contract", "fixed shapes", "coverage")  # they read the graphs without running them
_SIGNATURE_CHECKS = ("logits", "padding", "cache", "latency")
CHECKS = (
    *STATIC_CHECKS,
    *_SIGNATURE_CHECKS,
    "borders",
    "agreement",
    "drafter",
    "acceptance",
    "images",
    "device outputs",
    "fused attention",
)

# MediaTek's plugin lacks these. They put a drafter's logits in the vocabulary's order, and pick its clusters.
_DRAFTER_HOST_OPERATIONS = {"GATHER", "TOPK_V2"}
_MAX_GOLDEN_TOKENS = 4096
_ANSWERS = 4
_ANSWER_TOKENS = 48


@dataclasses.dataclass(frozen=True)
class CheckOptions:
    """The flags of `litert-executor check`."""

    golden: Path
    record: bool = False  # whether to write the golden
    accelerator: str = "cpu"
    threads: int | None = None
    tolerance: float | None = None
    latency: float | None = None
    dump: Path | None = None
    outputs: Path | None = None
    only: Collection[str] = CHECKS  # those that they depend on run too

    def __post_init__(self) -> None:
        for flag, value in (("--tolerance", self.tolerance), ("--latency", self.latency)):
            if value is not None:
                checks.real_number(flag, value, 1e-9)
        if self.record and (self.latency or self.outputs):
            raise Error(f"--{'latency' if self.latency else 'outputs'} compares with an earlier run. Give --golden.")
        if self.latency and self.accelerator == EMULATOR:
            raise Error("The emulator's times say nothing of a chip's. Leave --latency out.")
        if self.dump and self.outputs:
            raise Error("--outputs judges what a device made of an earlier --dump. Give one of them.")


def check_bundle(bundle: Bundle, options: CheckOptions, environment: Any, texts: Sequence[str] = ()) -> Report:
    """Runs the checks. A new golden, of `texts` or the built-in prompts, is written only if the bundle passes all."""
    golden = None if options.record else Golden.read(options.golden, bundle.manifest())
    if bundle.has_cpu_layout and (options.dump or options.outputs):
        raise Error(
            f"--dump and --outputs are for a bundle in the NPU layout, and {bundle.path} is not. Leave them out."
        )
    if options.dump:
        dumps.require_empty(options.dump)
    if options.outputs:
        dumps.require_outputs(options.outputs)
    device = Device.create(environment, options.accelerator, options.threads)
    with runnable(bundle, options.accelerator) as build:
        check_machine(device, build)
        report = _check_build(build, golden, options, environment, texts)
    return dataclasses.replace(report, bundle=bundle.path)


def _check_build(
    bundle: Bundle, golden: Golden | None, options: CheckOptions, environment: Any, texts: Sequence[str]
) -> Report:
    """`bundle` is the build that runs, which for the emulator may be another file than the caller's."""
    for section in bundle.sections:
        bundle.copy(section, None)  # a damaged file is bad input, not a regression
    check_runnable(bundle)

    accelerator = options.accelerator
    cases = [*_check_contract(bundle), *_check_fixed_shapes(bundle)]
    falls_back = accelerator == "npu" and not all(one.pieces for one in outline.coverage(bundle).values())
    cannot_run = falls_back or _any_failed(cases)
    cases += check_coverage(bundle, accelerator)
    if cannot_run or (accelerator == EMULATOR and _any_failed(cases)):
        cases.append(Case("logits", "all", skipped="the bundle cannot be run as it is"))
        return Report(bundle.path, label_of(bundle, accelerator), cases)

    with PlainExecutor(environment, bundle, accelerator, options.threads) as executor:
        golden = golden or _record(executor, texts)
        cases += _check_plain_graphs(executor, golden, options)
    if "fused attention" in options.only and is_for_fusing(bundle, accelerator) and not _any_failed(cases):
        with GraphSizedExecutor(environment, bundle, accelerator, options.threads) as fused:
            cases += decoding.check_fused(fused, golden, _tolerance(fused, golden, golden.accelerator, options))
    if options.record and not _any_failed(cases):
        golden.write(options.golden)
    return Report(bundle.path, executor.accelerator, cases)


def _check_plain_graphs(executor: PlainExecutor, golden: Golden, options: CheckOptions) -> list[Case]:
    if options.latency and golden.accelerator != executor.accelerator:
        raise Error(
            f"--latency needs a golden from the same accelerator, and this one is from the {golden.accelerator}, "
            f"not the {executor.accelerator}. Record one here."
        )
    golden_tolerance = _tolerance(executor, golden, golden.accelerator, options)
    own_tolerance = _tolerance(executor, executor.bundle.manifest(), executor.accelerator, options)
    runner = SignatureRunner(executor, golden.tokens)
    comparator = Comparator(golden.trace, golden_tolerance)
    wanted = set(options.only)

    cases: list[Case] = []
    if wanted.intersection(_SIGNATURE_CHECKS) or options.dump or options.outputs:
        cases += signatures.check_logits(runner, golden, comparator)
    if "padding" in wanted:
        cases += signatures.check_padding(runner, golden)
    if "cache" in wanted:
        cases += signatures.check_cache(runner, golden)
    if "latency" in wanted and options.latency:
        cases += signatures.check_latency(runner, golden, options.latency)
    if "borders" in wanted:
        cases += decoding.check_borders(executor, golden, comparator)
    if wanted & {"agreement", "drafter"}:
        cases += decoding.check_agreement(executor, golden, own_tolerance, golden_tolerance)
    if "drafter" in wanted and executor.has_drafter:
        cases += decoding.check_drafter_inputs(executor, golden, own_tolerance)
    if "acceptance" in wanted:
        cases.append(decoding.check_acceptance(executor, golden))
    if "images" in wanted:
        cases += images.check_encoder(executor)
    if options.dump and not _any_failed(cases):
        dumps.dump_inputs(runner, golden, options.dump)
    if options.outputs:
        cases += dumps.check_outputs(runner, golden, _tolerance(executor, golden, "npu", options), options.outputs)
    return cases


def _any_failed(cases: Sequence[Case]) -> bool:
    return any(case.failure for case in cases)


def _tolerance(executor: NpuExecutor, other: Golden | Manifest, other_accelerator: str, options: CheckOptions) -> float:
    """The tolerance between the executor's run and another."""
    own = executor.bundle.manifest()
    same_scales = own.cache_scales is not None and own.cache_scales == other.cache_scales
    accelerators = [executor.accelerator, other_accelerator]
    return options.tolerance or tolerance_for([own.quantize, other.quantize], accelerators, same_scales=same_scales)


def _check_contract(bundle: Bundle) -> Iterator[Case]:
    main = outline.signature_ports(bundle, contract.MAIN)
    if bundle.has_cpu_layout:
        for name, role in cpu_layout.roles(main, cpu_layout.decode_name(main) or "").items():
            yield Case("contract", name, next(cpu_layout.main_faults(main[name], role), None))
        return
    decode = conformance.largest_decode(main)
    for name, ports in main.items():
        yield Case("contract", name, next(conformance.main_faults(ports, decode), None))
    if bundle.has_head:
        drafter = outline.signature_ports(bundle, contract.MTP_DRAFTER)
        for name, ports in drafter.items():
            if bundle.manifest().imported_drafter:
                faults = conformance.imported_faults(ports, drafter, main)
            else:
                faults = conformance.drafter_faults(ports, main)
            yield Case("contract", name, next(faults, None))


def _check_fixed_shapes(bundle: Bundle) -> Iterator[Case]:
    for section in bundle.graphs():
        failures = (
            f"has a dynamic dimension in {signature}, in its tensor {tensors[0]}"
            for signature, tensors in outline.dynamic_tensors(bundle, section).items()
            if tensors
        )
        yield Case("fixed shapes", section, next(failures, None))


def check_coverage(bundle: Bundle, accelerator: str) -> Iterator[Case]:
    """Checks that an NPU runs every operation of each signature."""
    if accelerator not in NPUS:
        is_cpu = accelerator == "cpu"
        reason = "the accelerator is the CPU" if is_cpu else "the GPU takes a graph whole, or it is an error"
        yield Case("coverage", "all", skipped=reason)
        return
    for name, coverage in outline.coverage(bundle).items():
        leaves = f"leaves {listed(coverage.left)} on the CPU" if coverage.left else None
        may_use_host = accelerator != EMULATOR and name.startswith(contract.LITERT_LM_DRAFTER)
        if not coverage.pieces:
            yield Case("coverage", name, "falls back to the CPU: none of it is compiled for the NPU")
        elif leaves and may_use_host and _DRAFTER_HOST_OPERATIONS.issuperset(coverage.left):
            yield Case("coverage", name, note=f"{name} {leaves}")
        else:
            yield Case("coverage", name, leaves)


def _record(executor: PlainExecutor, texts: Sequence[str]) -> Golden:
    """Makes a golden. Its text is `texts` over and over, to the end of the context."""
    texts = texts or [prompt.text for prompt in read_prompts(str(BUILT_IN))]
    manifest = executor.bundle.manifest()
    language = language_of(executor.bundle)
    length = min(executor.context, _MAX_GOLDEN_TOKENS)
    repeated = itertools.cycle(language.tokenizer.encode("\n\n".join(texts), add_start=True))
    tokens = [token % executor.vocabulary_size for token in itertools.islice(repeated, length)]

    runner = SignatureRunner(executor, tokens)
    top_count = min(SKETCH_SIZE, executor.vocabulary_size)
    top_tokens = np.zeros((length, top_count), np.int32)
    trace = []
    for probe in runner.run_text(Role.VERIFY):
        negated = -probe.pipeline.scores().logits[: probe.rows]
        best = np.argpartition(negated, top_count - 1)[:, :top_count]
        order = np.take_along_axis(negated, best, -1).argsort()
        top_tokens[probe.start : probe.end] = np.take_along_axis(best, order, -1)
        trace.append(runner.outputs(probe, top_tokens))
    milliseconds = runner.milliseconds()

    # Drafts end at each power of two and at the points between, so that a cache of any size has some.
    ends = {int(2 ** (exponent / 2)) for exponent in range(5, 25)} | {length}
    roots = sorted(end - decoding.DRAFT_DEPTH for end in ends if end <= length)
    answers = []
    drafts = {}
    if executor.has_drafter:
        answers = [_answer(executor, language, text) for text in texts[:: max(len(texts) // _ANSWERS, 1)]]
        guesses = (decoding.draft_at(executor, tokens, root) for root in roots)
        drafts = concatenate([sketch_guesses(chain, executor.vocabulary_size) for chain in guesses])
    return Golden(
        source=manifest.source,
        fingerprint=manifest.fingerprint,
        quantize=manifest.quantize,
        cache_scales=manifest.cache_scales,
        accelerator=executor.accelerator,
        head=decoding.head_id(executor.bundle),
        tokens=tokens,
        top_tokens=top_tokens,
        trace=concatenate(trace),
        draft_roots=roots,
        drafts=drafts,
        answers=answers,
        counts=[decoding.speculate(executor, prompt, answer) for prompt, answer in answers],
        milliseconds=milliseconds,
    )


def _answer(executor: Executor, language: Language, text: str) -> list[list[int]]:
    """The tokens of a prompt, and those of its greedy answer."""
    prompt = encode_prompt(text, language.tokenizer, language.template, PromptOptions(), context=_MAX_GOLDEN_TOKENS)
    prompt = [token % executor.vocabulary_size for token in prompt[-(executor.context // 2) :]]
    answer = [int(decoding.prefill_text(executor, prompt, max_reused=0).argmax())]
    while len(answer) < min(_ANSWER_TOKENS, executor.context - len(prompt)):
        answer.append(int(executor.verify(DraftTree.chain(answer[-1:])).logits[0].argmax()))
        executor.commit([0])
    return [prompt, answer]
