"""Load, override and validate config files."""

from pipeline.config.loading import load_config

__all__ = ["load_config"]
