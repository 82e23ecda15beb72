"""A conversion from start to end."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.reference import Reference, check_near
from converters.checkpoint.source import Source
from converters.drafter_export import Assistant, export_assistant, export_drafter
from converters.export.embedders import write_embedder, write_per_layer_embedder
from converters.export.stage_graphs import export_aux
from converters.head_selection import LEAST_TOKENS_PER_PASS, load_head, tokens_per_pass
from converters.main_model import write_main
from converters.modeling.geometry import Geometry
from converters.packing.litert_lm_template import template_caveats
from converters.packing.metadata import text_sections
from converters.packing.pack import pack, unpack
from converters.quantize import recipe, texts
from converters.quantize.distance import Distance, logits_of
from converters.quantize.rounding import in_int8
from converters.quantize.static_calibration import quantize_statically
from converters.reports import Reports
from drafters.head_file import HeadFile
from litert_executor.backends.weight_cache import entry_of
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle, tokenizer_json
from litert_executor.bundle.litert_lm_limits import litert_lm_obstacle
from litert_executor.bundle.manifest import Manifest
from litert_executor.bundle.options import IN_FOUR_BITS, STATIC, ConvertOptions
from litert_executor.errors import Error
from litert_executor.store import cache
from litert_executor.store.prompt_files import BUILT_IN, read_prompts
from litert_executor.text.language import Language

_FAR = 0.5  # nats
_CLOSER_RECIPES = {"int4": "int8", "int8": "none", "a16w4": "a16w8", "a16w8": "none"}
_WHOLE_TOLERANCE = 2e-2  # each layer has been checked more closely, but their errors add up


@dataclasses.dataclass(frozen=True)
class Job:
    output: Path  # working files go beside it
    head: HeadFile | Path | None  # one of ours, or the folder of an assistant
    prompts: Sequence[str]  # to calibrate on, in place of the built-in text
    reports: Reports


def convert(source: Source, name: str, options: ConvertOptions, job: Job) -> None:
    reports, checkpoint = job.reports, Checkpoint.to_convert(source, options)
    geometry, manifest = checkpoint.geometry, checkpoint.manifest(name, options)
    head = load_head(job.head, manifest, geometry, shipped=options.mtp is None)
    sections = text_sections(checkpoint.text, checkpoint.family, geometry, options.graph_context)
    manifest = dataclasses.replace(manifest, litert_lm_caveats=list(_litert_lm_caveats(checkpoint, options)))
    for warning in [*checkpoint.caveats(), *_caveats(checkpoint, options), *manifest.litert_lm_caveats]:
        reports.send(warning=warning)

    reports.step("running it in transformers")
    reference = Reference.of(checkpoint, texts.held_out_text(checkpoint))

    reports.step("exporting the small graphs")
    graphs = {name: job.output.with_name(f"{name}.tflite") for name in (*contract.GRAPHS, contract.PER_LAYER_EMBEDDER)}
    write_embedder(checkpoint, options, in_int8, graphs[contract.EMBEDDER])
    write_per_layer_embedder(checkpoint, options, in_int8, graphs[contract.PER_LAYER_EMBEDDER])
    export_aux(checkpoint.ropes, options, geometry, graphs[contract.AUX])

    def on_layer(index: int) -> None:
        reports.step("exporting the decoder", f", layer {index + 1} of {len(checkpoint.spec.layers)}")

    samples = _calibration_texts(checkpoint, options.quantize, job)
    fits_float16 = write_main(checkpoint, reference, samples, options, graphs[contract.MAIN], on_layer)
    manifest = dataclasses.replace(manifest, float32_cache=not fits_float16)
    manifest, graphs = _with_head(
        sections, manifest, graphs, head, job, new=[contract.MAIN], allow_inaccurate=options.allow_inaccurate
    )

    reports.step("comparing it with the float model")
    _compare(graphs, reference, options, reports)
    _pack(sections, manifest, graphs, head, job)


def replace_head(bundle: Bundle, job: Job) -> None:
    """Writes a bundle again, with the job's head or with none. Its other sections are carried over as they are."""
    head = load_head(job.head, bundle.manifest(), Geometry.of_bundle(bundle), shipped=False)
    graphs = unpack(bundle, (name for name in bundle.graphs() if name not in contract.MTP_GRAPHS), job.output.parent)
    manifest, graphs = _with_head(bundle.texts(), bundle.manifest(), graphs, head, job, new=[])
    _pack(bundle.texts(), manifest, graphs, head, job)


def _pack(
    sections: dict[str, bytes],
    manifest: Manifest,
    graphs: dict[str, Path],
    head: HeadFile | Assistant | None,
    job: Job,
) -> None:
    """Packs the bundle. A head that was trained for other weights is measured, and a shipped one must pay to stay."""
    job.reports.step("packing the bundle")
    pack(sections, manifest, graphs, job.output)
    if not isinstance(head, HeadFile) or head.fingerprint == manifest.fingerprint:
        return
    job.reports.step("packing the bundle", ", and measuring its head")
    try:
        rate = tokens_per_pass(job.output)
    except Error as error:  # the bundle is made, and is not lost over this
        job.reports.send(
            warning=f"The head for {head.source} was trained on other weights, and cannot be measured. {error}"
        )
        return
    found = f"The head for {head.source} was trained on other weights. With these it makes {rate:.2f} tokens a pass"
    remedy = f"`litert-executor train-drafter CHECKPOINT --from {'HEAD' if job.head else head.source}` fits it to them."
    if rate >= LEAST_TOKENS_PER_PASS:
        job.reports.send(note=f"{found}. {remedy}")
    elif job.head:
        job.reports.send(warning=f"{found}, which is too few to pay. {remedy}")
    else:
        job.reports.send(note=f"{found}, which is too few to pay, so it is left out. {remedy}")
        cache.remove(entry_of(Bundle.open(job.output)))  # what the measuring left there fits only this bundle
        others = {name: path for name, path in graphs.items() if name not in contract.MTP_GRAPHS}
        pack(sections, dataclasses.replace(manifest, mtp_tokens=None, mtp_fingerprint=None), others, job.output)


def _caveats(checkpoint: Checkpoint, options: ConvertOptions) -> Iterator[str]:
    geometry, text = checkpoint.geometry, checkpoint.text
    if options.context and options.context > checkpoint.model_context:
        yield (
            f"--context is {options.context:,}, but the model was made for {checkpoint.model_context:,} positions. "
            "Beyond them its text is poor, as it is in transformers."
        )
    if obstacle := litert_lm_obstacle(options.graph_context, max(geometry.head_sizes), checkpoint.longrope):
        yield f"This bundle will give wrong text in LiteRT-LM: {obstacle}. It runs as usual here."
    if text.chat_template and text.rendered([{"role": "user", "content": "Hello"}], opens_reply=True) is None:
        yield "The chat template refuses a plain message, so the conversion is calibrated and checked on raw text."
    if options.quantize in IN_FOUR_BITS:
        yield from recipe.int4_caveats(checkpoint.spec, options.quantize)


def _litert_lm_caveats(checkpoint: Checkpoint, options: ConvertOptions) -> Iterator[str]:
    """Those that `inspect` cannot tell from the graphs, so the manifest keeps them."""
    if options.widths[0] > (checkpoint.geometry.window or options.graph_context):
        yield "The narrowest width is above the sliding window, so LiteRT-LM must not speculate with this bundle."
    if source := checkpoint.text.chat_template:
        yield from template_caveats(source, checkpoint.text.special_tokens())


def _calibration_texts(checkpoint: Checkpoint, quantize: str, job: Job) -> list[list[int]]:
    if quantize == "none":
        return []
    if not job.prompts:
        return texts.built_in_texts(checkpoint, quantize)
    taken = list(texts.prompt_texts(checkpoint, job.prompts))
    if len(taken) < len(job.prompts) and quantize != "a16w8":  # whose weights need none, and whose scales take them all
        job.reports.send(
            warning=f"The weights' calibration takes up to {texts.MOST_TOKENS:,} tokens, which are the first "
            f"{len(taken):,} of your {len(job.prompts):,} prompts."
        )
    return taken


def _with_head(
    sections: dict[str, bytes],
    manifest: Manifest,
    graphs: dict[str, Path],
    head: HeadFile | Assistant | None,
    job: Job,
    new: list[str],
    allow_inaccurate: bool = False,
) -> tuple[Manifest, dict[str, Path]]:
    """Adds the drafter's graphs. For an NPU, it calibrates them with the `new` ones, which were just made."""
    tokens = head.weights["tokens"].tolist() if isinstance(head, HeadFile) else None
    manifest = dataclasses.replace(manifest, mtp_tokens=tokens, mtp_fingerprint=head.own_fingerprint if head else None)
    if head:
        job.reports.step("exporting the MTP drafter")
        new = [*new, contract.MTP_DRAFTER]
        if isinstance(head, HeadFile):
            graphs = graphs | export_drafter(head, graphs, manifest.quantize)
        else:
            graphs = graphs | export_assistant(head, graphs, manifest.quantize)
    if manifest.quantize in STATIC and new:
        job.reports.step("calibrating")
        language = Language.of(tokenizer_json(sections[contract.TOKENIZER]), manifest, ())
        prompts = job.prompts or [prompt.text for prompt in read_prompts(str(BUILT_IN))]
        manifest = quantize_statically(
            graphs, new, manifest, language, prompts, job.reports, allow_inaccurate=allow_inaccurate
        )
    return manifest, graphs


def _compare(graphs: dict[str, Path], reference: Reference, options: ConvertOptions, reports: Reports) -> None:
    logits = logits_of(graphs, reference)
    if options.quantize == "none":
        check_near(
            logits, reference.logits, "The bundle's logits differ from transformers'", tolerance=_WHOLE_TOLERANCE
        )
        return
    # No answer is drawn after the first token alone, and its outliers would outweigh all the other positions.
    count = max(len(logits) - 1, 1)
    distance = Distance.between(reference.logits[-count:], logits[-count:])
    figures = (
        f"Distance from float, on {count} held-out tokens: a mean KL divergence of {distance.divergence:.4f}, "
        f"and the same top token at {distance.agreement:.1%}."
    )
    if distance.divergence < _FAR:
        reports.send(note=figures)
    elif options.allow_inaccurate:
        reports.send(warning=f"{figures} That is far, so expect poor text.")
    else:
        raise Error(
            f"{figures} From {_FAR} on the text is poor, so no {options.quantize} bundle was written. Use --quantize "
            f"{_CLOSER_RECIPES[options.quantize]}, or convert with --allow-inaccurate (allow_inaccurate=True) to have "
            "it anyway."
        )
