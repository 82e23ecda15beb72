"""Writes an imported drafter's sections: its signatures, from one lowering, and the tables that the host looks up."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from converters.export.lowering import with_gpu_workarounds
from converters.export.specialization import Sentinels, Specialization, specialize
from converters.export.stage_graphs import write_tables
from converters.export.template import Rows, StoredWeight, Template
from converters.importing.jobs import BLOCK, EXTEND, MARKOV, Jobs
from converters.modeling.decoder import HEAD
from converters.modeling.weights import Tensors
from converters.quantize.recipe import to_int8
from litert_executor.bundle import contract
from litert_executor.graph.writer import write_tflite

_WIDE_STEP_ROWS = 8  # they share `contract.ANCESTOR_SLOTS`, so with more, deep nodes would lose their ancestors
_EXTEND_ROWS = (8, 64)  # for the accepted rows of a tree, and for a prompt


class JobShape(NamedTuple):
    """One signature of the drafter."""

    name: str
    job: str
    rows: int
    slots: int  # of its cache


@dataclasses.dataclass(frozen=True)
class _Sentinels(Sentinels):
    """A chained drafter shifts its rows by one, so its template also has tensors with one row fewer."""

    def rewrite(self, number: int, rows: int, slots: int) -> int:
        return rows - 1 if number == self.rows - 1 else super().rewrite(number, rows, slots)


def job_shapes(jobs: Jobs, cache_sizes: Sequence[int]) -> Iterator[JobShape]:
    """On an NPU a call costs the time to read the weights, so there each step from a node also has a wide form."""
    context = max(cache_sizes)
    node_rows = (1, _WIDE_STEP_ROWS) if jobs.for_npu else (1,)
    block_size = jobs.checkpoint.settings()["block_size"]
    for job in jobs.names:
        for rows in {EXTEND: _EXTEND_ROWS, BLOCK: (block_size,)}.get(job, node_rows):
            for slots in [context] if job in (EXTEND, MARKOV) else cache_sizes:
                name = contract.imported_signature(job, rows, slots, context=context)
                yield JobShape(name, job, rows, contract.imported_slots(slots, is_block=block_size > 0))


def export_imported(jobs: Jobs, cache_sizes: Sequence[int], folder: Path, *, is_quantized: bool) -> dict[str, Path]:
    """Writes the drafter's sections into `folder`, and returns their paths. Beside any quantized model it is int8."""
    paths = {contract.MTP_DRAFTER: folder / f"{contract.MTP_DRAFTER}.tflite"}
    _write_signatures(jobs, cache_sizes, paths[contract.MTP_DRAFTER], is_quantized=is_quantized)
    tables = [table for table in (jobs.checkpoint.own_embeddings, jobs.checkpoint.markov_table) if table]
    if tables:
        paths[contract.MTP_AUX] = folder / f"{contract.MTP_AUX}.tflite"
        write_tables([_stored(table.chunks(), is_quantized) for table in tables], paths[contract.MTP_AUX])
    return paths


def _write_signatures(jobs: Jobs, cache_sizes: Sequence[int], path: Path, *, is_quantized: bool) -> None:
    template = Template(path.parent, "drafter")
    weights: dict[str, StoredWeight] = {}
    for name, chunks in jobs.weights():
        rows = _centred_lm_head(jobs) if name == HEAD and is_quantized else chunks
        weights[name] = template.store.add(_stored(rows, is_quantized))

    sentinels = _Sentinels.avoiding(_dimensions(jobs, weights.values()))
    samples = {job: jobs.inputs(job, sentinels.rows, sentinels.slots) for job in jobs.names}
    inputs = template.add_inputs({port: sample for of_job in samples.values() for port, sample in of_job.items()})

    def all_jobs(tensors: Tensors, inputs: Tensors) -> dict[str, Tensor]:
        results = {job: jobs.run(job, tensors, inputs) for job in jobs.names}
        return {f"{job}_{port}": output for job, outputs in results.items() for port, output in outputs.items()}

    outputs = template.add("jobs", all_jobs, weights, inputs)
    shapes = []
    for name, job, rows_of_job, slots in job_shapes(jobs, cache_sizes):
        own_outputs = {port.removeprefix(f"{job}_"): port for port in outputs if port.startswith(f"{job}_")}
        shapes.append(Specialization(name, rows_of_job, slots, own_outputs, inputs.keys() - samples[job].keys()))
    write_tflite(specialize(with_gpu_workarounds(template.finish(outputs)), sentinels, shapes), path)


def _stored(chunks: Iterable[Tensor], is_quantized: bool) -> Iterator[Rows]:
    return (to_int8(chunk) if is_quantized and chunk.ndim == 2 else Rows(chunk) for chunk in chunks)


def _centred_lm_head(jobs: Jobs) -> Iterator[Tensor]:
    """An LM head's rows are mostly their mean, which would take much of their 8 bits and changes no probability."""
    lm_head = jobs.checkpoint.lm_head
    total = torch.zeros(lm_head.stored.shape[1])
    for chunk in lm_head.chunks():
        total += chunk.sum(dim=0)
    return (chunk.sub_(total / len(lm_head.stored)) for chunk in lm_head.chunks())


def _dimensions(jobs: Jobs, weights: Iterable[StoredWeight]) -> set[int]:
    """The sizes that a sentinel must avoid, and for its sake those that are one larger."""
    layer = jobs.checkpoint.spec.attention_layers[0]
    sizes = {size for weight in weights for size in weight.shape}
    sizes |= {layer.head_size, layer.heads, layer.heads + layer.kv_heads, layer.heads + 2 * layer.kv_heads}
    sizes |= {tensor.shape[-1] for job in jobs.names for tensor in jobs.inputs(job, 1, 1).values()}
    return sizes | {size + 1 for size in sizes}
