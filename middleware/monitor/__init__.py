"""Middleware that evaluate, save, log and end a run."""
