"""Middleware that edit or regroup collected data before it is learned from."""
