"""Every config key, with its type, range, default and description."""
