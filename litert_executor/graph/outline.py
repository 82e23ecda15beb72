"""Reads facts about a bundle's signatures straight from their flatbuffers, without unpacking or compiling them."""

import collections
import contextlib
import functools
import math
import mmap
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.conformance import Port, Ports
from litert_executor.errors import DamagedBundleError

DISPATCHED = "DISPATCH_OP"  # the custom operator that stands for one piece of a graph that was compiled for an NPU


class Coverage(NamedTuple):
    """How much of a signature an NPU's compiler took."""

    pieces: int  # that were compiled
    left: collections.Counter[str]  # the operators that stay on the CPU, by kind


def signature_ports(bundle: Bundle, section: str) -> dict[str, Ports]:
    """Each signature's ports, by the contract's names."""

    def ports(signature: Any, subgraph: Any, side: str) -> dict[str, Port]:
        tensors = _port_tensors(bundle, signature, side)
        return {name: _port(subgraph.Tensors(index)) for name, index in tensors.items()}

    with _model(bundle, section) as model:
        return {
            name: Ports(ports(signature, subgraph, "Inputs"), ports(signature, subgraph, "Outputs"))
            for name, signature, subgraph in _signatures(model)
        }


def coverage(bundle: Bundle) -> dict[str, Coverage]:
    """The coverage of each signature of the main model, the drafter and the vision encoder."""
    found = {}
    for section in [name for name in contract.ON_ACCELERATOR if name in bundle.sections]:
        with _model(bundle, section) as model:
            kinds = _kinds(model)
            for name, _, subgraph in _signatures(model):
                counts = collections.Counter(kinds[operator.OpcodeIndex()] for operator in each(subgraph, "Operators"))
                found[name] = Coverage(counts.pop(DISPATCHED, 0), counts)
    return found


def is_compiled(bundle: Bundle, section: str) -> bool:
    with _model(bundle, section) as model:
        return DISPATCHED in _kinds(model)


def dynamic_tensors(bundle: Bundle, section: str) -> dict[str, list[str]]:
    """The names of the tensors that have a dimension without a fixed size, by signature."""
    with _model(bundle, section) as model:
        return {
            name: [
                (tensor.Name() or b"").decode()
                for tensor in each(subgraph, "Tensors")
                if min([0, *each(tensor, "Shape"), *each(tensor, "ShapeSignature")]) < 0
            ]
            for name, _, subgraph in _signatures(model)
        }


def unread_inputs(bundle: Bundle, section: str) -> dict[str, set[str]]:
    """The inputs that no operator reads, by signature."""
    found = {}
    with _model(bundle, section) as model:
        for name, signature, subgraph in _signatures(model):
            read = {index for operator in each(subgraph, "Operators") for index in each(operator, "Inputs")}
            inputs = _port_tensors(bundle, signature, "Inputs")
            found[name] = {port for port, index in inputs.items() if index not in read}
    return found


def mask_sizes(bundle: Bundle, section: str) -> dict[str, int]:
    """By signature, the elements of the largest mask that is added to attention scores, with any repeats for heads."""
    found = {}
    with _model(bundle, section) as model:
        kinds = _kinds(model)
        for name, signature, subgraph in _signatures(model):
            inputs = _port_tensors(bundle, signature, "Inputs")
            masks = {index for port, index in inputs.items() if port in contract.MASKS}
            added = set()
            for operator in each(subgraph, "Operators"):
                read_masks = masks.intersection(each(operator, "Inputs"))
                if kinds[operator.OpcodeIndex()] == "ADD":
                    added |= read_masks
                elif read_masks:
                    masks.update(each(operator, "Outputs"))
            found[name] = max((math.prod(each(subgraph.Tensors(index), "Shape")) for index in added), default=0)
    return found


def type_name(code: int) -> str:
    """The numpy name of a `TensorType`."""
    return _enum_names("TensorType")[code].lower()


def operator_name(code: int | None) -> str:
    return _enum_names("BuiltinOperator").get(code, str(code))


def each(table: Any, field: str) -> Iterator[Any]:
    """The items of a flatbuffer table's vector `field`."""
    length = getattr(table, f"{field}Length")()
    return map(getattr(table, field), range(length))


@contextlib.contextmanager
def _model(bundle: Bundle, section: str) -> Iterator[Any]:
    with bundle.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            yield _schema().Model.GetRootAs(content, bundle.sections[section].begin)
        except (struct.error, AttributeError, TypeError, ValueError, LookupError):
            raise DamagedBundleError.of(bundle.path, f"damaged: its {section} section is not a graph") from None


def _schema() -> Any:
    from ai_edge_litert import schema_py_generated  # slow to import, and a load on the CPU does without it

    return schema_py_generated


@functools.cache
def _enum_names(enumeration: str) -> dict[Any, str]:
    return {code: name for name, code in vars(getattr(_schema(), enumeration)).items() if name.isupper()}


def _signatures(model: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name, the definition and the subgraph of each signature."""
    for signature in each(model, "SignatureDefs"):
        yield signature.SignatureKey().decode(), signature, model.Subgraphs(signature.SubgraphIndex())


def _port_tensors(bundle: Bundle, signature: Any, side: str) -> dict[str, int]:
    """Tensor indices by the contract's names of their ports. `side` is "Inputs" or "Outputs"."""
    tensors = {port.Name().decode(): port.TensorIndex() for port in each(signature, side)}
    if bundle.has_cpu_layout:
        renamed = cpu_layout.contract_names([port.Name().decode() for port in each(signature, "Inputs")])
        return {renamed.get(name, name): index for name, index in tensors.items()}
    return tensors


def _kinds(model: Any) -> list[str]:
    """The name of each of the model's operator codes."""
    names = _enum_names("BuiltinOperator")
    return [
        (code.CustomCode() or b"").decode() or names[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        for code in each(model, "OperatorCodes")
    ]


def _port(tensor: Any) -> Port:
    quantization = tensor.Quantization()
    return Port(
        shape=tuple(each(tensor, "Shape")),
        type=type_name(tensor.Type()),
        scales=tuple(each(quantization, "Scale")) if quantization else (),
        zero_points=tuple(each(quantization, "ZeroPoint")) if quantization else (),
        is_dynamic=-1 in each(tensor, "ShapeSignature"),
    )
