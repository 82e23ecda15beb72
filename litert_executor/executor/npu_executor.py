"""Loads a bundle's graphs into LiteRT, and chooses the back end that runs them."""

import functools
import logging
import os
from typing import Any

from litert_executor.backends.cpu import kernel
from litert_executor.backends.cpu.fused_graph import NotFusableError
from litert_executor.backends.cpu.kernel import Recipe
from litert_executor.backends.interface import Backend
from litert_executor.backends.litert.backend import PlainBackend
from litert_executor.backends.litert.buffer import DeviceBuffer
from litert_executor.backends.litert.device import EMULATOR, Device
from litert_executor.backends.litert.host_memory import explaining_lack_of_memory, require_memory
from litert_executor.backends.placement import place
from litert_executor.backends.weight_cache import BundleGraphs, entry_of
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import STATIC
from litert_executor.errors import AcceleratorError, Error, OptionError
from litert_executor.executor.context import ContextSettings, checked_context
from litert_executor.executor.executor import Executor
from litert_executor.executor.preparation import prepared
from litert_executor.graph.compatibility import check_runnable

_LOGGER = logging.getLogger(__name__)
_SCORES = {contract.LOGITS, contract.DRAFT_LOGITS}


class NpuExecutor(Executor):
    """Runs a bundle in a LiteRT environment, which it borrows and never closes. Use it from one thread at a time.

    Everything is compiled and allocated here. docs/api.md lists the members that are public.
    """

    _FUSES = True  # whether it may replace attention with the CPU's kernels

    def __init__(
        self,
        environment: Any,
        bundle: Bundle,
        accelerator: str = "cpu",
        threads: int | None = None,
        *,
        context: int | None = None,
    ) -> None:
        self._requested_context = checked_context(context)
        self._device = Device.create(environment, accelerator, threads)
        if not isinstance(bundle, Bundle):
            raise OptionError(f"bundle must be a Bundle, not {bundle!r}. Use Bundle.open(path).", option="bundle")
        self.bundle = bundle
        self._process_id = os.getpid()
        with explaining_lack_of_memory(bundle.path, accelerator):
            has_head = check_runnable(bundle)
            device, label = place(self._device, bundle)
            self.graphs = BundleGraphs(device, bundle, entry_of(bundle))
            with self.graphs.loading():
                if bundle.has_cpu_layout:
                    self._load_cpu_layout(bundle)
                else:
                    self._load_npu_layout(device, bundle, label, has_head)
            require_memory()
        self._settings.warn_if_beyond_model()

    def _context_settings(self, bundle: Bundle, backend: Backend) -> ContextSettings:
        return ContextSettings.of(bundle.manifest(), self._requested_context, is_fused=not backend.has_fixed_slots)

    def _load_npu_layout(self, device: Device, bundle: Bundle, label: str, has_head: bool) -> None:
        backend = self._backend(bundle)
        super().__init__(
            self.graphs,
            label,
            has_head=has_head,
            mtp_tokens=bundle.manifest().mtp_tokens,
            imported=bundle.manifest().imported_drafter,
            backend=backend,
            settings=self._context_settings(bundle, backend),
        )
        if device.accelerator not in ("cpu", EMULATOR):
            self._warm_up(device)
        for section in bundle.graphs() - self.graphs.loaded.keys():
            bundle.copy(section, None)  # only LiteRT-LM runs these, but their damage should show here too

    def _load_cpu_layout(self, bundle: Bundle) -> None:
        threads = self._device.threads
        context = self._requested_context
        with prepared(bundle, self.graphs, threads, context, fuses=self._FUSES) as (preparation, folder):
            backend = preparation.load(self.graphs, folder)
            super().__init__(
                self.graphs,
                "cpu",
                has_head=bool(preparation.layout.drafter),
                mtp_tokens=None,
                backend=backend,
                layout=preparation.layout,
                settings=self._context_settings(bundle, backend),
            )

    def close(self) -> None:
        """Frees the graphs and the cache. The environment stays open."""
        super().close()
        self.graphs.loaded.clear()

    def check_open(self) -> None:
        super().check_open()
        self._device.check_open()
        if self._device.accelerator != "cpu" and self._process_id != os.getpid():
            raise Error(
                "This model was loaded before the process forked, and its accelerator's driver did not come along. "
                "Load it again in this process."
            )

    def _backend(self, bundle: Bundle) -> Backend:
        """The CPU's kernels where they can run this bundle, and otherwise its plain graphs."""
        if not is_for_fusing(bundle, self._device.accelerator):
            return PlainBackend()
        obstacle = kernel.obstacle()
        if not obstacle:
            recipe = Recipe.of(bundle.manifest().quantize)
            if bundle.manifest().float32_cache:
                recipe = recipe._replace(is_half=False)
            sections = [*bundle.accelerated(), contract.AUX] if recipe.has_linears else bundle.accelerated()
            try:
                return self.graphs.fuse(recipe, dict.fromkeys(sections))
            except NotFusableError as error:
                obstacle = f"{error}. Convert the checkpoint again"
        _warn_of_plain_attention(obstacle)
        return PlainBackend()

    def _warm_up(self, device: Device) -> None:
        """Runs every signature once, since a driver may accept a graph and refuse it only when it first runs."""
        for signature in self.runner.signatures():
            caches = [buffer for port, buffer in signature.inputs.items() if contract.is_cache(port)]
            # LiteRT-LM's prefill does not read its last cache. Elsewhere, a host buffer would be a stale cache.
            needs_all_on_device = bool(signature.outputs.keys() & _SCORES) or device.shares_with_cpu
            if needs_all_on_device and not all(isinstance(cache, DeviceBuffer) for cache in caches):
                raise AcceleratorError(
                    f"LiteRT keeps a cache of {signature.name} in the host's memory, so attention has fallen back from "
                    f"the {device.accelerator.upper()} to the CPU. Check the driver, with --verbose for LiteRT's log.",
                    accelerator=device.accelerator,
                )
            signature.run()


class GraphSizedExecutor(NpuExecutor):
    """Limits the context to the slots and the rope of the bundle's graphs, which are what `check` examines."""

    def _context_settings(self, bundle: Bundle, backend: Backend) -> ContextSettings:
        return ContextSettings(self._requested_context)


class PlainExecutor(GraphSizedExecutor):
    """Runs the bundle's own graphs even on the CPU, and prepares every signature of the main model."""

    _FUSES = False

    def _backend(self, bundle: Bundle) -> Backend:
        self.graphs[contract.MAIN].prepare()
        return PlainBackend()


def is_for_fusing(bundle: Bundle, accelerator: str) -> bool:
    """Whether a bundle runs with fused attention.

    On the CPU, a bundle for an NPU stands for what a chip would compute, so it keeps its own attention.
    """
    is_ours = not bundle.manifest().from_other_exporter
    return accelerator == "cpu" and (bundle.has_cpu_layout or (is_ours and bundle.manifest().quantize not in STATIC))


@functools.cache
def _warn_of_plain_attention(obstacle: str) -> None:
    _LOGGER.warning(
        "Attention tuned for the CPU cannot be used: %s. The bundle's plain graphs run instead. The context is at "
        "most their size, a long text takes about twice as long and more memory, and once quantized their text can "
        "vary from run to run.",
        obstacle,
    )
