"""Batches, array trees, spaces and masks, and pure functions over them."""
