"""Reads a bundle's signatures from its graphs' own flatbuffers, without compiling them."""

import collections
import contextlib
import math
import mmap
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.conformance import Port, Ports
from litert_executor.errors import DamagedBundleError

DISPATCHED = "DISPATCH_OP"  # stands for all the operations of one piece that was compiled for an NPU


def signature_ports(bundle: Bundle, section: str) -> dict[str, Ports]:
    """Each signature's ports, by the contract's names."""
    with _model(bundle, section) as model:
        types = _names("TensorType")

        def side(subgraph: Any, ports: Any) -> dict[str, Port]:
            return {port.Name().decode(): _port(subgraph.Tensors(port.TensorIndex()), types) for port in ports}

        found = {
            name: Ports(side(subgraph, each(signature, "Inputs")), side(subgraph, each(signature, "Outputs")))
            for name, signature, subgraph in _signatures(model)
        }
    return {name: cpu_layout.renamed(ports) for name, ports in found.items()} if bundle.has_cpu_layout else found


class Coverage(NamedTuple):
    pieces: int  # that were compiled for an NPU
    left: collections.Counter[str]  # how often each other kind of operation occurs


def coverage(bundle: Bundle) -> dict[str, Coverage]:
    """What was compiled and what was left, by signature of the main model and the drafter."""
    found = {}
    for section in bundle.accelerated():
        with _model(bundle, section) as model:
            kinds = _kinds(model)
            for name, _, subgraph in _signatures(model):
                counts = collections.Counter(kinds[one.OpcodeIndex()] for one in each(subgraph, "Operators"))
                found[name] = Coverage(counts.pop(DISPATCHED, 0), counts)
    return found


def constant_bytes(bundle: Bundle, section: str) -> int:
    with _model(bundle, section) as model:
        return sum(buffer.Size() or buffer.DataLength() for buffer in each(model, "Buffers"))


def is_compiled(bundle: Bundle, section: str) -> bool:
    with _model(bundle, section) as model:
        return DISPATCHED in _kinds(model)


def dynamic_tensors(bundle: Bundle, section: str) -> dict[str, list[str]]:
    """The names of those that have a dimension without a fixed size, by signature."""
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
    """The inputs that no operation takes, by signature."""
    found, own = {}, cpu_layout.own_name if bundle.has_cpu_layout else str
    with _model(bundle, section) as model:
        for name, signature, subgraph in _signatures(model):
            read = {index for operator in each(subgraph, "Operators") for index in each(operator, "Inputs")}
            found[name] = {
                own(port.Name().decode()) for port in each(signature, "Inputs") if port.TensorIndex() not in read
            }
    return found


def mask_sizes(bundle: Bundle, section: str) -> dict[str, int]:
    """By signature, the size of the largest mask that is added to attention scores, with its repeats for heads."""
    found = {}
    with _model(bundle, section) as model:
        kinds = _kinds(model)
        for name, signature, subgraph in _signatures(model):
            masks = {port.TensorIndex() for port in each(signature, "Inputs") if port.Name().decode() in contract.MASKS}
            added = set()
            for operator in each(subgraph, "Operators"):
                if taken := masks.intersection(each(operator, "Inputs")):
                    if kinds[operator.OpcodeIndex()] == "ADD":
                        added |= taken
                    else:
                        masks.update(each(operator, "Outputs"))
            found[name] = max((math.prod(each(subgraph.Tensors(index), "Shape")) for index in added), default=0)
    return found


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


def _names(enumeration: str) -> dict[int, str]:
    return {code: name for name, code in vars(getattr(_schema(), enumeration)).items() if name.isupper()}


def type_name(code: int) -> str:
    """The element type's name in numpy."""
    return _names("TensorType")[code].lower()


def operator_name(code: int | None) -> str:
    return _names("BuiltinOperator").get(-1 if code is None else code, str(code))


def each(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def _signatures(model: Any) -> Iterator[tuple[str, Any, Any]]:
    for signature in each(model, "SignatureDefs"):
        yield signature.SignatureKey().decode(), signature, model.Subgraphs(signature.SubgraphIndex())


def _kinds(model: Any) -> list[str]:
    names = _names("BuiltinOperator")
    return [
        (code.CustomCode() or b"").decode() or names[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        for code in each(model, "OperatorCodes")
    ]


def _port(tensor: Any, types: dict[int, str]) -> Port:
    table = tensor.Quantization()
    scales, zeros = (tuple(each(table, field)) if table else () for field in ("Scale", "ZeroPoint"))
    return Port(
        tuple(each(tensor, "Shape")), types[tensor.Type()].lower(), scales, zeros, -1 in each(tensor, "ShapeSignature")
    )
