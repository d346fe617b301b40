"""Middleware that step envs and deliver trajectories or episodes."""
