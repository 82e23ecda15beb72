"""Which of the two supported releases of ai-edge-litert is installed: 2.3, which the converter needs, or 2.4."""

import ai_edge_litert

IS_LITERT_2_3 = ai_edge_litert.__version__.startswith("2.3.")
