"""The executor over a bundle's graphs, in LiteRT."""

from typing import Any

from drafters.errors import Error
from litert_executor.bundle import contract
from litert_executor.bundle.bundle import Bundle
from litert_executor.executor.executor import Executor
from litert_executor.runtime.device import Device
from litert_executor.runtime.graph import Graph
from litert_executor.runtime.host_memory import release_free_heap
from litert_executor.runtime.logs import quietly, silence_exit
from litert_executor.runtime.weight_cache import load_graphs


class NpuExecutor(Executor):
    """Runs a bundle in a LiteRT environment, which it borrows and never closes. Use it from one thread at a time.

    Everything is compiled and allocated here. docs/api.md lists the members that are public.
    """

    def __init__(self, environment: Any, bundle: Bundle, accelerator: str = "cpu", threads: int | None = None) -> None:
        self._device = Device.create(environment, accelerator, threads)
        if not isinstance(bundle, Bundle):
            raise Error(f"bundle must be a Bundle, not {bundle!r}. Use Bundle.open(path).")
        graphs = {contract.AUX: Graph(self._device, bundle.read(contract.AUX))} | load_graphs(self._device, bundle)
        for section in bundle.graphs() - graphs.keys():
            bundle.copy(section, None)  # only stock runs these, but their damage should show here too
        with quietly():  # binding runs the rope graph, and the first run in a process logs
            super().__init__(graphs, bundle.manifest().mtp_tokens, accelerator)
        silence_exit()

    def close(self) -> None:
        """Frees the graphs and the cache. The environment stays open."""
        with quietly():
            super().close()
        release_free_heap()

    def check_open(self) -> None:
        super().check_open()
        self._device.check_open()
