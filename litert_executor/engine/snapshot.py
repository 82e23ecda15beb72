from litert_executor.executor.batch import common_prefix_length as shared_length

__all__ = ["shared_length"]
