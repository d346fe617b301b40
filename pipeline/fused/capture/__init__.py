"""Runs a step to learn what Python state it reads, and which ATen ops it performs."""
