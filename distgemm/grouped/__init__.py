"""Grouped products: many products of unequal shapes in one call, kept as tables with one entry a product."""
