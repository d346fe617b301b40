"""Middleware that carry data and weights between the nodes of a launched run."""
