"""The built-in connector stages."""
