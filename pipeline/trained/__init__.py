"""Loads a run's policy, and evaluates policies."""
