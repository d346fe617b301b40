"""Continues a run from its newest whole checkpoint. docs/resuming.md describes what users see."""
