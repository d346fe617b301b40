"""Samplers, which choose the stored rows that a batch is built from."""
