"""A conversion from start to end."""

import dataclasses
import errno
import gc
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from converters import main_graph, per_layer, stage_graphs
from converters.calibration import quantize_statically
from converters.checkpoint import Checkpoint
from converters.decoder import StaticDecoder
from converters.geometry import Geometry
from converters.metadata import text_sections
from converters.mtp.assistant import Assistant
from converters.mtp.export import export_assistant, export_drafter
from converters.mtp.head_file import HeadFile, fitting_head
from converters.pack import pack, unpack
from converters.quantization import for_small_graphs, int4_caveat, read_template
from converters.reports import Reports
from converters.self_check import Reference
from converters.source import ignored_settings
from converters.stamping import Telltales, stamp
from converters.stock_template import only_grows, template_for_stock
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle, tokenizer_json
from litert_executor.bundle.manifest import Manifest
from litert_executor.bundle.options import ConvertOptions
from litert_executor.bundle.stock_limits import stock_obstacle
from litert_executor.runtime.host_memory import release_free_heap
from litert_executor.runtime.tflite_writer import write_tflite
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.language import Language


@dataclasses.dataclass(frozen=True)
class Job:
    output: Path  # working files go beside it
    head: HeadFile | Path | None  # one of ours, or the folder of an assistant
    prompts: Sequence[str]  # to calibrate on
    reports: Reports


def convert(folder: Path, name: str, options: ConvertOptions, job: Job) -> None:
    scratch, reports = job.output.parent, job.reports
    checkpoint = Checkpoint.load(folder)
    geometry, telltales = Geometry.of(checkpoint.model), main_graph.choose_telltales(checkpoint.model)
    manifest = checkpoint.manifest(name, options.quantize)
    head = load_head(job.head, manifest, geometry, shipped=options.mtp is None)
    if manifest.chat_template:
        ChatTemplate(manifest.chat_template, manifest.special_tokens)  # refuse a broken one now, not at every load
    texts = text_sections(checkpoint, manifest, geometry, options.context)
    for warning in _warnings(checkpoint, folder, geometry, options):
        reports.send(warning=warning)
    _check_room(scratch, float_bytes=4 * sum(weight.numel() for weight in checkpoint.model.parameters()))

    reports.step("exporting the small graphs")
    graphs = {section: scratch / f"{section}.tflite" for section in (*contract.GRAPHS, contract.PER_LAYER_EMBEDDER)}
    _export_small_graphs(checkpoint, options, geometry, telltales, graphs)

    # A float copy of the weights is the unit of memory. No step from here on holds more than two.
    reports.step("exporting the decoder")
    reference, template = Reference.of(checkpoint.model), scratch / "template.tflite"
    decoder = StaticDecoder(checkpoint.model, checkpoint.family, for_float16=options.quantize == "a16w8")
    del checkpoint
    _free_memory()
    main_graph.export_template(decoder, geometry, telltales, template)
    decoder.to_empty(device="meta")  # the exporter's caches keep the module alive
    _free_memory()

    reports.step("checking it against transformers")
    reference.check(template, telltales)
    _free_memory()

    reports.step("making every shape")
    _stamp_main(template, options, geometry, telltales, graphs[contract.MAIN])
    template.unlink()
    _finish(texts, manifest, graphs, head, job, new=[contract.MAIN])


def replace_head(bundle: Bundle, job: Job) -> None:
    """Writes a bundle again, with the job's head or with none. Its other sections are carried over as they are."""
    head = load_head(job.head, bundle.manifest(), Geometry.of_bundle(bundle), shipped=False)
    graphs = unpack(bundle, (name for name in bundle.graphs() if name not in contract.MTP_GRAPHS), job.output.parent)
    _finish(bundle.texts(), bundle.manifest(), graphs, head, job, new=[])


def load_head(
    given: HeadFile | Path | None, manifest: Manifest, geometry: Geometry, *, shipped: bool
) -> HeadFile | Assistant | None:
    if isinstance(given, Path):
        return Assistant.load(given, geometry, for_float16=manifest.quantize == "a16w8")
    return fitting_head(given, manifest.source, manifest.fingerprint) if given or shipped else None


def _warnings(checkpoint: Checkpoint, folder: Path, geometry: Geometry, options: ConvertOptions) -> Iterator[str]:
    config = checkpoint.model.config
    if options.context > config.max_position_embeddings:
        yield (
            f"The context is {options.context:,}, but the model was made for {config.max_position_embeddings:,} "
            "positions. Expect poor text beyond them."
        )
    if obstacle := stock_obstacle(options.context, max(geometry.head_sizes)):
        yield f"This bundle will give wrong text in stock LiteRT-LM: {obstacle}. It runs as usual here."
    if options.widths[0] > (geometry.window or options.context):
        yield "The narrowest width is above the sliding window, so stock LiteRT-LM must not speculate with this bundle."
    source, variables = checkpoint.chat_template(), checkpoint.special_tokens()
    if source and not only_grows(template_for_stock(source, variables, has_start_token=False), {}):
        yield "The chat template rewrites earlier turns, so stock LiteRT-LM will refuse a second one. Here it works."
    if options.quantize == "int4" and (caveat := int4_caveat(checkpoint.model)):
        yield caveat
    if ignored := ignored_settings(folder):
        yield f"The checkpoint's generation_config.json sets {', '.join(ignored)}, which is not applied."
    if unused := [name for name in checkpoint.family.unused if getattr(config, name, None)]:
        yield f"The checkpoint's config.json sets {', '.join(unused)}, which neither transformers nor we apply."


def _export_small_graphs(
    checkpoint: Checkpoint, options: ConvertOptions, geometry: Geometry, telltales: Telltales, graphs: dict[str, Path]
) -> None:
    model, template = checkpoint.model, graphs[contract.EMBEDDER].with_suffix(".float")
    write_tflite(per_layer.per_layer_embedder(model.model, options, geometry), graphs[contract.PER_LAYER_EMBEDDER])
    stage_graphs.export_embedder_template(model, telltales, template)
    embedder = read_template(template, for_small_graphs(options.quantize))
    write_tflite(stamp(embedder, telltales, stage_graphs.embedder_stamps(options, geometry)), graphs[contract.EMBEDDER])
    template.unlink()
    stage_graphs.export_aux(model, options, geometry, graphs[contract.AUX])


def _stamp_main(template: Path, options: ConvertOptions, geometry: Geometry, telltales: Telltales, path: Path) -> None:
    stamps = [
        main_graph.stamp_for(
            contract.main_signature(shape, context=options.context, first_width=options.widths[0]), shape, geometry
        )
        for shape in geometry.shapes(options)
    ]
    main = stamp(read_template(template, options.quantize), telltales, stamps)
    if not geometry.per_layer:
        per_layer.add_unused_inputs(main, options, geometry)
    write_tflite(main, path)


def _finish(
    texts: dict[str, bytes],
    manifest: Manifest,
    graphs: dict[str, Path],
    head: HeadFile | Assistant | None,
    job: Job,
    new: list[str],
) -> None:
    """`new` are the accelerated graphs that were just made."""
    tokens = head.weights["tokens"].tolist() if isinstance(head, HeadFile) else None
    manifest = dataclasses.replace(manifest, mtp_tokens=tokens, mtp_fingerprint=head.own_fingerprint if head else None)
    if head:
        job.reports.step("exporting the MTP drafter")
        quantize, new = for_small_graphs(manifest.quantize), [*new, contract.MTP_DRAFTER]
        if isinstance(head, HeadFile):
            graphs = graphs | export_drafter(head, graphs, quantize)
        else:
            graphs = graphs | export_assistant(head, graphs, quantize)
    if manifest.quantize == "a16w8" and new:
        job.reports.step("calibrating")
        language = Language.of(tokenizer_json(texts[contract.TOKENIZER]), manifest, ())
        manifest = quantize_statically(graphs, new, manifest, language, job.prompts)
    job.reports.step("packing the bundle")
    pack(texts, manifest, graphs, job.output)


def _free_memory() -> None:
    gc.collect()
    release_free_heap()


def _check_room(scratch: Path, float_bytes: int) -> None:
    """The template and its check are each a float copy of the weights. Fail now, not minutes from now."""
    needed, free = 2 * float_bytes, shutil.disk_usage(scratch).free
    if free < needed:
        reason = f"the conversion needs {needed / 1e6:,.0f} MB there, and {free / 1e6:,.0f} MB are free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({reason})")
