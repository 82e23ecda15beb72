"""A conversion from start to end: from a checkpoint to a bundle, or from a bundle to one with another MTP head."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from converters.checkpoint.checkpoint import Checkpoint
from converters.checkpoint.model import Reference, check_close
from converters.checkpoint.source import Source
from converters.checkpoint.weights import EMBEDDING
from converters.drafter_export import export_drafter
from converters.export.stage_graphs import (
    write_aux,
    write_embedder,
    write_embedder_of,
    write_per_layer_embedder,
    write_tied_embedder,
)
from converters.head_selection import (
    LEAST_TOKENS_PER_PASS,
    AnyHead,
    default_head,
    load_head,
    reduced_vocabulary,
    tokens_per_pass,
)
from converters.importing.checkpoint import DraftCheckpoint
from converters.importing.export import export_imported
from converters.importing.jobs import Jobs
from converters.main_model import write_main
from converters.modeling.decoder import CentredHead
from converters.modeling.geometry import Geometry
from converters.packing.litert_lm_template import template_caveats
from converters.packing.metadata import call_caveats, text_sections
from converters.packing.pack import pack, unpack
from converters.quantize import calibration, keeping, recipe
from converters.quantize.distance import Distance, plain_graph_logits
from converters.quantize.static_calibration import quantize_statically
from converters.reports import Reports
from converters.vision.encoder import Encoder, NoEncoderError
from drafters.head_file import HeadFile
from litert_executor.backends.weight_cache import entry_of
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle, tokenizer_json
from litert_executor.bundle.manifest import Manifest
from litert_executor.bundle.options import IN_FOUR_BITS, STATIC, ConvertOptions
from litert_executor.errors import Error
from litert_executor.store import cache
from litert_executor.store.prompt_files import BUILT_IN, read_prompts
from litert_executor.text.language import Language

_MAX_DIVERGENCE = 0.5  # nats
_MORE_EXACT = {"int4": "int8", "int8": "none", "a16w4": "a16w8", "a16w8": "none"}
_NO_DRAFTS = "LiteRT-LM runs this bundle only without drafts, since it keeps no cache for a drafter."
_END_TO_END_TOLERANCE = 2e-2  # each layer has been checked more closely, but their errors add up


@dataclasses.dataclass(frozen=True)
class Job:
    output: Path  # working files go beside it
    head: HeadFile | Path | None  # one of our MTP heads, or the folder of another drafter
    prompts: Sequence[str]  # to calibrate on, in place of the built-in text
    reports: Reports


@dataclasses.dataclass
class _Contents:
    """What the bundle will hold, so far."""

    texts: dict[str, bytes]  # the tokenizer and the metadata, by section
    manifest: Manifest
    graphs: dict[str, Path]  # by section

    def update_manifest(self, **fields: object) -> None:
        self.manifest = dataclasses.replace(self.manifest, **fields)  # type: ignore[arg-type]


def convert(source: Source, name: str, options: ConvertOptions, job: Job) -> None:
    """Converts a checkpoint to the bundle `job.output`. `name` is recorded as its source."""
    # A bundle for an NPU always runs its plain graphs, so its context cannot grow.
    checkpoint = Checkpoint.open(source, options.graph_context, grows=options.quantize not in STATIC)
    choice = keeping.choose(checkpoint.weights, options)
    options = dataclasses.replace(options, quantize=choice.quantize)
    encoder = _vision_encoder(checkpoint, options, job.reports)
    options = encoder.fitted(options) if encoder else options
    if options.windows > 1 and not checkpoint.geometry.with_ring(dataclasses.replace(options, windows=1)).ring:
        raise Error("--windows would change nothing: this model's layers all get every slot. Leave it out.")
    checkpoint = dataclasses.replace(checkpoint, options=options)
    keeper = keeping.Keeper(checkpoint.weights, for_npu=options.quantize in STATIC) if choice.keeps_integers else None
    manifest = checkpoint.manifest(name, options)
    head = load_head(job.head, manifest, checkpoint.geometry, checkpoint) if job.head else None
    if options.mtp is None:
        head = default_head(checkpoint, lambda warning: job.reports.send(warning=warning))
    imported = head if isinstance(head, DraftCheckpoint) else None
    texts = text_sections(
        checkpoint.text, checkpoint.family, checkpoint.geometry, options.graph_context, takes_images=bool(encoder)
    )
    graphs = {key: job.output.with_name(f"{key}.tflite") for key in (*contract.GRAPHS, contract.PER_LAYER_EMBEDDER)}
    contents = _Contents(texts, manifest, graphs)
    contents.update_manifest(kept_integers=choice.keeps_integers)
    litert_lm_caveats = list(_litert_lm_caveats(checkpoint, options, imported))
    if encoder:
        texts[contract.METADATA] = encoder.litert_lm_metadata(texts[contract.METADATA])
        litert_lm_caveats += encoder.litert_lm_caveats(texts[contract.METADATA])
    contents.update_manifest(litert_lm_caveats=litert_lm_caveats)
    for warning in [*checkpoint.caveats(), *_caveats(checkpoint, options), *contents.manifest.litert_lm_caveats]:
        job.reports.send(warning=warning)
    if choice.note:
        job.reports.send(note=choice.note)

    job.reports.step("running it in transformers")
    reference = Reference.record(checkpoint.model, checkpoint.spec, calibration.held_out_text(checkpoint))

    job.reports.step("exporting the small graphs")
    write_per_layer_embedder(checkpoint, options, recipe.to_int8, graphs[contract.PER_LAYER_EMBEDDER])
    write_aux(checkpoint.ropes, options, checkpoint.geometry, graphs[contract.AUX])

    samples = [] if keeper and keeper.keeps_tables else _calibration_texts(checkpoint, options.quantize, job)
    taps = imported.drafter.taps if imported else []
    main = write_main(checkpoint, reference, samples, options, graphs[contract.MAIN], job.reports, keeper, taps)
    contents.update_manifest(float32_cache=not main.fits_float16)
    _write_embedder(checkpoint, options, main.head, keeper, graphs[contract.EMBEDDER])
    if keeper:
        job.reports.send(note=keeper.note())
    _set_head(contents, head, job.reports)
    if imported:
        jobs = Jobs(imported, for_npu=options.quantize in STATIC, tap_scale=main.residual_scale)
        is_quantized = options.quantize != "none"
        contents.graphs |= export_imported(jobs, options.cache_sizes, job.output.parent, is_quantized=is_quantized)
    if options.quantize in STATIC:
        sections = [section for section in contract.ACCELERATED if section in contents.graphs]
        _calibrate_for_npu(contents, sections, job, allow_inaccurate=options.allow_inaccurate)

    if encoder:
        job.reports.step("comparing it with the float model", ", and exporting its vision encoder")
        vision_graphs, images = encoder.write(job.output.parent, is_quantized=options.quantize != "none")
        contents.graphs |= vision_graphs
        contents.update_manifest(images=images)

    job.reports.step("comparing it with the float model")
    _check_accuracy(contents.graphs, reference, options, choice, job.reports)
    _pack(contents, head, job)


def replace_head(bundle: Bundle, job: Job) -> None:
    """Writes a bundle again, with the job's head or with none. Its other sections are carried over as they are."""
    head = load_head(job.head, bundle.manifest(), Geometry.of_bundle(bundle)) if job.head else None
    kept = [section for section in bundle.graphs() if section not in contract.MTP_GRAPHS]
    contents = _Contents(bundle.texts(), bundle.manifest(), unpack(bundle, kept, job.output.parent))
    contents.update_manifest(
        litert_lm_caveats=[one for one in bundle.manifest().litert_lm_caveats if one != _NO_DRAFTS]
    )
    _set_head(contents, head, job.reports)
    if head and contents.manifest.quantize in STATIC:
        _calibrate_for_npu(contents, [contract.MTP_DRAFTER], job, allow_inaccurate=False)
    _pack(contents, head, job)


def _vision_encoder(checkpoint: Checkpoint, options: ConvertOptions, reports: Reports) -> Encoder | None:
    try:
        return None if options.text_only else Encoder.of(checkpoint)
    except NoEncoderError as reason:
        reports.send(note=f"The bundle takes no images: {reason}.")
        return None


def _write_embedder(
    checkpoint: Checkpoint, options: ConvertOptions, head: CentredHead | None, keeper: keeping.Keeper | None, path: Path
) -> None:
    if keeper and keeper.keeps_tables:
        write_embedder_of(keeper.table(EMBEDDING, checkpoint.spec.embedding_factor), checkpoint, options, path)
    # An NPU's compiler repacks the LM head, so there the embedder has nothing to share.
    elif head and options.quantize not in STATIC and checkpoint.has_tied_embeddings:
        write_tied_embedder(checkpoint, options, head, recipe.to_int8, path)
    else:
        write_embedder(checkpoint, options, recipe.to_int8, path)


def _caveats(checkpoint: Checkpoint, options: ConvertOptions) -> Iterator[str]:
    if options.context and options.context > checkpoint.model_context:
        yield (
            f"--context is {options.context:,}, but the model was made for {checkpoint.model_context:,} positions. "
            "Beyond them its text is poor, as it is in transformers."
        )
    obstacle = contract.litert_lm_obstacle(
        options.graph_context, max(checkpoint.geometry.head_sizes), checkpoint.longrope
    )
    if obstacle:
        yield f"This bundle will give wrong text in LiteRT-LM: {obstacle}. It runs as usual here."
    if checkpoint.text.chat_template and checkpoint.text.sample_prompt() is None:
        yield "The chat template refuses a plain message, so the conversion is calibrated and checked on raw text."
    if options.quantize in IN_FOUR_BITS:
        yield from recipe.int4_caveats(checkpoint.spec, options.quantize)


def _litert_lm_caveats(
    checkpoint: Checkpoint, options: ConvertOptions, imported: DraftCheckpoint | None
) -> Iterator[str]:
    """Yields the warnings about LiteRT-LM that `inspect` cannot derive from the graphs, so the manifest keeps them."""
    if checkpoint.geometry.states:
        yield "LiteRT-LM runs this hybrid without drafts, since it cannot take tokens back out of its state."
    elif imported:
        yield _NO_DRAFTS
    elif options.widths[0] > (checkpoint.geometry.window or options.graph_context):
        yield "The narrowest width is above the sliding window, so LiteRT-LM must not speculate with this bundle."
    if checkpoint.text.chat_template:
        yield from template_caveats(checkpoint.text.chat_template, checkpoint.text.special_tokens())
        yield from call_caveats(checkpoint.text.chat_template)


def _calibration_texts(checkpoint: Checkpoint, quantize: str, job: Job) -> list[list[int]]:
    if quantize == "none":
        return []
    if not job.prompts:
        return calibration.built_in_texts(checkpoint, quantize)
    texts = list(calibration.prompt_texts(checkpoint, job.prompts))
    if len(texts) < len(job.prompts):
        job.reports.send(
            warning=f"The weights' calibration takes up to {calibration.MAX_PROMPT_TOKENS:,} tokens, which are the "
            f"first {len(texts):,} of your {len(job.prompts):,} prompts."
        )
    return texts


def _set_head(contents: _Contents, head: AnyHead | None, reports: Reports) -> None:
    """Records a drafter in the manifest, and adds its graphs unless it is imported. None removes any drafter."""
    contents.graphs = {name: path for name, path in contents.graphs.items() if name not in contract.MTP_GRAPHS}
    contents.update_manifest(
        mtp_tokens=reduced_vocabulary(head),
        mtp_fingerprint=head.own_fingerprint if head else None,
        imported_drafter=head.settings() if isinstance(head, DraftCheckpoint) else None,
    )
    if head:
        reports.step("exporting the MTP drafter")
    if head and not isinstance(head, DraftCheckpoint):
        contents.graphs |= export_drafter(head, contents.graphs, contents.manifest.quantize)


def _calibrate_for_npu(contents: _Contents, sections: list[str], job: Job, *, allow_inaccurate: bool) -> None:
    job.reports.step("calibrating")
    language = Language.of(tokenizer_json(contents.texts[contract.TOKENIZER]), contents.manifest, ())
    prompts = job.prompts or [prompt.text for prompt in read_prompts(str(BUILT_IN))]
    contents.manifest = quantize_statically(
        contents.graphs, sections, contents.manifest, language, prompts, job.reports, allow_inaccurate=allow_inaccurate
    )


def _check_accuracy(
    graphs: dict[str, Path], reference: Reference, options: ConvertOptions, choice: keeping.Choice, reports: Reports
) -> None:
    """Compares the finished graphs with transformers: a float bundle must match, and a quantized one must be near."""
    logits = plain_graph_logits(graphs, reference.tokens)
    if options.quantize == "none":
        check_close(logits, reference.logits, "The bundle's logits differ from transformers'", _END_TO_END_TOLERANCE)
        return
    # No answer is drawn after the first token alone, and its outliers would outweigh all the other positions.
    count = max(len(logits) - 1, 1)
    distance = Distance.between(reference.logits[-count:], logits[-count:])
    is_from_integers = choice.note or choice.keeps_integers
    subject = "Distance from the dequantized weights" if is_from_integers else "Distance from float"
    remedy = f"--quantize {_MORE_EXACT[options.quantize]}"
    if choice.keeps_integers and options.quantize not in STATIC:  # our kernels round the activations less than XNNPACK
        subject = "Distance of the plain graphs, which LiteRT-LM runs, from the dequantized weights"
        remedy = "--requantize"
    figures = (
        f"{subject}, on {count} held-out tokens: a mean KL divergence of {distance.divergence:.4f}, "
        f"and the same top token at {distance.agreement:.1%}."
    )
    if distance.divergence < _MAX_DIVERGENCE:
        reports.send(note=figures)
    elif options.allow_inaccurate:
        reports.send(warning=f"{figures} That is far, so expect poor text.")
    else:
        raise Error(
            f"{figures} From {_MAX_DIVERGENCE} on the text is poor, so no {options.quantize} bundle was written. Use "
            f"{remedy}, or convert with --allow-inaccurate (allow_inaccurate=True) to have it anyway."
        )


def _pack(contents: _Contents, head: AnyHead | None, job: Job) -> None:
    """Packs the bundle. A head that was trained on other weights is measured, and may be left out again."""
    job.reports.step("packing the bundle")
    pack(contents.texts, contents.manifest, contents.graphs, job.output)
    if isinstance(head, DraftCheckpoint) and job.head:
        _report_imported(head, job)
    if (
        isinstance(head, HeadFile)
        and head.fingerprint != contents.manifest.fingerprint
        and _should_drop_head(head, job)
    ):
        cache.remove(entry_of(Bundle.open(job.output)))  # what the measurement cached fits only this bundle
        _set_head(contents, None, job.reports)
        pack(contents.texts, contents.manifest, contents.graphs, job.output)


def _report_imported(drafter: DraftCheckpoint, job: Job) -> None:
    """Nothing ties an imported drafter to one model of its sizes, so only its drafts show that it is the right one."""
    subject = f"The {drafter.drafter.config.kind} drafter"
    rate = _measure_head(job, f"{subject} cannot be measured.")
    if rate is None:
        return
    finding = f"{subject} makes {rate:.2f} tokens a pass"
    if rate >= LEAST_TOKENS_PER_PASS:
        job.reports.send(note=f"{finding}. `litert-executor bench` says whether that pays on this device.")
    else:
        job.reports.send(warning=f"{finding}, which is too few to pay. Check that it was trained for this very model.")


def _should_drop_head(head: HeadFile, job: Job) -> bool:
    """Measures and reports the head in the packed bundle. Only a shipped head that gains too little is dropped."""
    subject = f"The head for {head.source} was trained on other weights"
    rate = _measure_head(job, f"{subject}, and cannot be measured.")
    if rate is None:
        return False
    finding = f"{subject}. With these it makes {rate:.2f} tokens a pass"
    remedy = f"`litert-executor train-drafter CHECKPOINT --from {'HEAD' if job.head else head.source}` fits it to them."
    if rate >= LEAST_TOKENS_PER_PASS:
        job.reports.send(note=f"{finding}. {remedy}")
    elif job.head:
        job.reports.send(warning=f"{finding}, which is too few to pay. {remedy}")
    else:
        job.reports.send(note=f"{finding}, which is too few to pay, so it is left out. {remedy}")
        return True
    return False


def _measure_head(job: Job, complaint: str) -> float | None:
    """The tokens per pass of the packed bundle's head. The bundle is finished, so a failure is only a warning."""
    job.reports.step("packing the bundle", ", and measuring its head")
    try:
        return tokens_per_pass(job.output)
    except Error as error:
        job.reports.send(warning=f"{complaint} {error}")
        return None
