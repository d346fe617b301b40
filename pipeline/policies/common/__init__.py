"""Functions and classes that several algorithms call."""
