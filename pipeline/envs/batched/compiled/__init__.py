"""Compiles a Gymnasium env that is written in plain numeric Python into a `BatchedEnv`, through numba."""
