"""A conversion from start to end."""

import dataclasses
import errno
import os
import shutil
from pathlib import Path

from converters import main_graph, per_layer_stub, stage_graphs
from converters.checkpoint import Checkpoint
from converters.mtp.export import export_drafter
from converters.mtp.head_file import HeadFile, chosen_head
from converters.pack import pack, text_sections
from converters.quantization import for_small_graphs, int4_caveat, read_template
from converters.reports import Reports
from converters.self_check import check_against_transformers
from converters.source import ignored_settings
from converters.stamping import stamp
from converters.tflite_writer import write_tflite
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.manifest import Manifest
from litert_executor.bundle.options import ConvertOptions
from litert_executor.bundle.stock_limits import stock_obstacle
from litert_executor.text.chat_template import ChatTemplate


def convert(folder: Path, name: str, output: Path, options: ConvertOptions, reports: Reports) -> None:
    """Writes the bundle to `output`, and its working files beside it."""
    scratch = output.parent
    checkpoint = Checkpoint.load(folder)
    model, config = checkpoint.model, checkpoint.model.config
    manifest = checkpoint.manifest(name, options.quantize)
    head = chosen_head(options.mtp, name, manifest.fingerprint)
    if manifest.chat_template:
        ChatTemplate(manifest.chat_template, manifest.special_tokens)  # refuse a broken one now, not at every load
    texts = text_sections(checkpoint, manifest, options.context)
    if options.context > config.max_position_embeddings:
        reports.send(
            warning=f"The context is {options.context:,}, but the model was made for "
            f"{config.max_position_embeddings:,} positions. Expect poor text beyond them."
        )
    if obstacle := stock_obstacle(options.context, config.head_dim):
        reports.send(warning=f"This bundle will give wrong text in stock LiteRT-LM: {obstacle}. It runs as usual here.")
    if options.quantize == "int4" and (caveat := int4_caveat(config)):
        reports.send(warning=caveat)
    if ignored := ignored_settings(folder):
        reports.send(
            warning=f"The checkpoint's generation_config.json sets {', '.join(ignored)}, which is not applied."
        )
    _check_room(scratch, float_bytes=4 * sum(weight.numel() for weight in model.parameters()))

    reports.step("exporting the decoder")
    template, telltales = scratch / "template.tflite", main_graph.choose_telltales(config)
    main_graph.export_template(model, telltales, template)

    reports.step("checking it against transformers")
    check_against_transformers(read_template(template), telltales, model, scratch)

    reports.step("making every shape")
    graphs = {section: scratch / f"{section}.tflite" for section in (*contract.GRAPHS, contract.PER_LAYER_EMBEDDER)}
    stamps = [
        main_graph.stamp_for(
            contract.main_signature(shape, context=options.context, first_width=options.widths[0]), shape, config
        )
        for shape in options.shapes(config.head_dim)
    ]
    main = stamp(read_template(template, options.quantize), telltales, stamps)
    per_layer_stub.add_unused_inputs(main, options, config.head_dim)
    write_tflite(main, graphs[contract.MAIN])
    del main
    template.unlink()

    reports.step("exporting the small graphs")
    stage_graphs.export_embedder_template(model, telltales, template)
    embedder = stamp(
        read_template(template, for_small_graphs(options.quantize)),
        telltales,
        stage_graphs.embedder_stamps(options, config),
    )
    write_tflite(embedder, graphs[contract.EMBEDDER])
    template.unlink()
    stage_graphs.export_aux(model, options, graphs[contract.AUX])
    stub = per_layer_stub.stub_embedder(options, config.head_dim, config.vocab_size)
    write_tflite(stub, graphs[contract.PER_LAYER_EMBEDDER])

    _finish(texts, manifest, graphs, head, output, reports)


def replace_head(bundle: Bundle, head: HeadFile | None, output: Path, reports: Reports) -> None:
    """Writes a bundle again, with this head or with none. Its other sections are carried over as they are."""
    kept = [section for section in bundle.graphs() if section not in contract.MTP_GRAPHS]
    graphs = {section: output.with_name(f"{section}.tflite") for section in kept}
    for section, path in graphs.items():
        bundle.extract(section, path)
    texts = {section: bundle.read(section) for section in (contract.METADATA, contract.TOKENIZER)}
    _finish(texts, bundle.manifest(), graphs, head, output, reports)


def _finish(
    texts: dict[str, bytes],
    manifest: Manifest,
    graphs: dict[str, Path],
    head: HeadFile | None,
    output: Path,
    reports: Reports,
) -> None:
    if head:
        reports.step("exporting the MTP drafter")
        graphs = graphs | export_drafter(head, graphs, for_small_graphs(manifest.quantize))
    reports.step("packing the bundle")
    pack(
        texts,
        dataclasses.replace(manifest, mtp_tokens=head.weights["tokens"].tolist() if head else None),
        graphs,
        output,
    )


def _check_room(scratch: Path, float_bytes: int) -> None:
    """The template and its check are each a float copy of the weights. Fail now, not minutes from now."""
    needed, free = 2 * float_bytes, shutil.disk_usage(scratch).free
    if free < needed:
        reason = f"the conversion needs {needed / 1e6:,.0f} MB there, and {free / 1e6:,.0f} MB are free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({reason})")
