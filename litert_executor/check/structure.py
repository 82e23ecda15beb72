"""The checks that read a bundle's graphs without running them: contract, fixed shapes and coverage."""

from collections.abc import Iterator

from litert_executor.backends.litert.environment import EMULATOR, NPUS
from litert_executor.backends.placement import listed
from litert_executor.bundle import conformance, contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.check.report import Case
from litert_executor.graph import outline

# MediaTek's plugin lacks these. They put a drafter's logits in the vocabulary's order, and pick its clusters.
HOST_STEPS = {"GATHER", "TOPK_V2"}


def check_contract(bundle: Bundle) -> Iterator[Case]:
    main = outline.signature_ports(bundle, contract.MAIN)
    if bundle.has_cpu_layout:
        for name, role in cpu_layout.roles(main, cpu_layout.decode_name(main) or "").items():
            yield Case("contract", name, next(cpu_layout.main_faults(main[name], role), None))
        return
    decode = conformance.largest_decode(main)
    for name, ports in main.items():
        yield Case("contract", name, next(conformance.main_faults(ports, decode), None))
    if bundle.has_head:
        for name, ports in outline.signature_ports(bundle, contract.MTP_DRAFTER).items():
            yield Case("contract", name, next(conformance.drafter_faults(ports, main), None))


def check_fixed_shapes(bundle: Bundle) -> Iterator[Case]:
    for section in bundle.graphs():
        found = outline.dynamic_tensors(bundle, section).items()
        faults = (f"has a dynamic dimension in {name}, in its tensor {names[0]}" for name, names in found if names)
        yield Case("fixed shapes", section, next(faults, None))


def check_coverage(bundle: Bundle, accelerator: str) -> Iterator[Case]:
    if accelerator not in NPUS:
        reason = (
            "the accelerator is the CPU" if accelerator == "cpu" else "the GPU takes a graph whole, or it is an error"
        )
        yield Case("coverage", "all", skipped=reason)
        return
    for name, one in outline.coverage(bundle).items():
        leaves = f"leaves {listed(one.left)} on the CPU" if one.left else None
        if not one.pieces:
            yield Case("coverage", name, "falls back to the CPU: none of it is compiled for the NPU")
        elif (
            leaves
            and accelerator != EMULATOR
            and name.startswith(contract.LITERT_LM_DRAFTER)
            and {*one.left} <= HOST_STEPS
        ):
            yield Case("coverage", name, note=f"{name} {leaves}")
        else:
            yield Case("coverage", name, leaves)
