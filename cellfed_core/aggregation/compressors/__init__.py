"""The compressor registry. Importing it registers the built-in compressors."""

from cellfed_core.aggregation.compressors import quantizers, sign, topk  # noqa: F401
from cellfed_core.aggregation.compressors.compressor import Compressor, compressors

__all__ = ["Compressor", "compressors"]
