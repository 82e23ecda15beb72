"""Changes a finished bundle's graphs, or makes it look like another exporter's."""

import copy
import dataclasses

import litert_lm_builder as builder
from ai_edge_litert import schema_py_generated as schema
from litert_lm_builder.runtime.proto.executor_metadata_pb2 import ExecutorMetadata

import litert_executor as lx
from converters.packing.pack import pack, unpack
from litert_executor.graph.editing import SignatureEditor
from litert_executor.graph.writer import rewrite_tflite

MAIN, DRAFTER = "tf_lite_prefill_decode", "tf_lite_mtp_drafter"
OPERATOR = schema.BuiltinOperator


def changed(source, folder, change, template=None, **manifest):
    """`change` gets the file of each graph, by section."""
    bundle = lx.Bundle.open(source)
    graphs = unpack(bundle, bundle.graphs(), folder)
    change(graphs)
    metadata = bundle.metadata()
    metadata.jinja_prompt_template = template or metadata.jinja_prompt_template
    texts = bundle.texts() | {"llm_metadata": metadata.SerializeToString()}
    pack(texts, dataclasses.replace(bundle.manifest(), **manifest), graphs, folder / "changed.litertlm")
    return folder / "changed.litertlm"


def in_signatures(prefix, edit, section=MAIN, exactly=False):
    """A change of each signature whose name starts with, or is `exactly`, `prefix`."""

    def change(graphs):
        with rewrite_tflite(graphs[section]) as model:
            for signature in model.signatureDefs:
                if (name := signature.signatureKey.decode()) == prefix or (name.startswith(prefix) and not exactly):
                    edit(SignatureEditor(model, signature))

    return change


def before_inputs(graph, names, make):
    """`make(given, used)` adds operations from new inputs to the tensors that the graph has used as such."""
    ports, operators = graph.ports("inputs"), graph.subgraph.operators
    graph.subgraph.operators = []
    given = {name: graph.add(copy.copy(graph.tensors[ports[name]])) for name in names}
    for name in names:
        graph.tensors[ports[name]].name = f"used_{name}"
    make(given, ports)
    graph.subgraph.operators += operators
    graph.set_ports("inputs", ports | given)


def after_output(graph, name, kind, *constants, options=None):
    ports = graph.ports("outputs")
    inputs = [ports[name], *map(graph.constant, constants)]
    graph.set_ports(
        "outputs", ports | {name: graph.run(kind, inputs, graph.tensor(graph.tensors[ports[name]].shape), options)}
    )


def as_from_other_exporter(source, folder, change=lambda graphs: None, metadata=lambda metadata: None, window=None):
    """Without the manifest, the checksums and our own prefill. `window` goes into the executor's metadata."""
    bundle = lx.Bundle.open(source)
    graphs = unpack(bundle, bundle.graphs(), folder)
    if not bundle.manifest().from_other_exporter:
        with rewrite_tflite(graphs[MAIN]) as model:
            model.signatureDefs = [one for one in model.signatureDefs if not one.signatureKey.startswith(b"chunk")]
    change(graphs)
    metadata(settings := bundle.metadata())
    (folder / "metadata.pb").write_bytes(settings.SerializeToString())
    other = builder.LitertLmFileBuilder().add_llm_metadata(str(folder / "metadata.pb"))
    if window:
        executor = ExecutorMetadata.FromString(bundle.read("executor_metadata"))
        executor.llm_executor_metadata.attention_mask_settings.sliding_window_size = window
        (folder / "executor.pb").write_bytes(executor.SerializeToString())
        other.add_executor_metadata(str(folder / "executor.pb"))
    if "sentencepiece_tokenizer" in bundle.sections:
        bundle.extract("sentencepiece_tokenizer", folder / "tokenizer.model")
        other.add_sentencepiece_tokenizer(str(folder / "tokenizer.model"))
    else:
        (folder / "tokenizer.json").write_bytes(bundle.tokenizer_json())
        other.add_hf_tokenizer(str(folder / "tokenizer.json"))
    for section, path in graphs.items():
        add = other.add_tflite_weights if section.endswith("_weights") else other.add_tflite_model
        add(str(path), builder.TfLiteModelType(section.removesuffix("_weights")))
    with (folder / "other.litertlm").open("wb") as file:
        other.build(file)
    return folder / "other.litertlm"
