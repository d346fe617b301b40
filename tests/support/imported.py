"""Undoes the imports of modules that a test has written."""

import sys


def forget_modules_in(folder, names):
    """Remove those of these modules from `sys.modules` that came from this folder."""
    for name in list(names):
        attributes = getattr(sys.modules[name], "__dict__", {})
        # A namespace package has no file, but its spec prints its folders.
        if str(folder) in f"{attributes.get('__file__')} {attributes.get('__spec__')}":
            del sys.modules[name]
