"""Envs that step as whole arrays, for `env.type="batched"`. docs/batched-envs.md describes them."""
