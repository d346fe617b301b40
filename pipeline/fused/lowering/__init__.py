"""Rules that turn ATen ops into statements. An op without a rule is left to torch."""

from pipeline.fused.lowering import copies, indexing, normalization, optimizers, pointwise, products, reductions
from pipeline.fused.lowering.rules import lowered

__all__ = ["copies", "indexing", "lowered", "normalization", "optimizers", "pointwise", "products", "reductions"]
