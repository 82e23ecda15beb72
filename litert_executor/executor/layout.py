"""All that an executor does differently for one layout of bundle or another."""

from collections.abc import Mapping, Sequence

from litert_executor.backends.cpu.kernel import Kernels
from litert_executor.backends.litert.graph import Graphs
from litert_executor.bundle.contract import Shape
from litert_executor.executor.context import ContextSettings
from litert_executor.executor.draft_pipeline import DraftPipeline, bind_draft_pipelines
from litert_executor.executor.kv_cache import BufferCache, FusedCache, KvCache
from litert_executor.executor.pipeline import Pipeline, bind_pipelines


class Layout:
    """The NPU layout, whose graphs only read the cache. `CpuLayout` is the other."""

    @property
    def takes_trees(self) -> bool:
        """Otherwise a pass verifies only a chain."""
        return True

    def pipelines(
        self, graphs: Graphs, kernels: Kernels | None, settings: ContextSettings, *, every: bool = False
    ) -> dict[Shape, Pipeline]:
        return bind_pipelines(graphs, kernels, settings, every=every)

    def draft_pipelines(
        self, graphs: Graphs, decodes: Mapping[int, Pipeline], mtp_tokens: Sequence[int] | None, context: int
    ) -> dict[int, list[DraftPipeline]]:
        return bind_draft_pipelines(graphs, decodes, mtp_tokens, context)

    def cache(self, decodes: Mapping[int, Pipeline], kernels: Kernels | None) -> KvCache:
        if kernels:
            return FusedCache(decodes, kernels)
        return BufferCache({slots: decode.caches for slots, decode in decodes.items()})
