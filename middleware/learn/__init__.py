"""Middleware that store data, fetch batches and update a policy."""
