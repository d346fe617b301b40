"""The config's `precision`, for the steps that are not compiled."""

from contextlib import AbstractContextManager, nullcontext

import torch

from pipeline.config.validated import Config
from pipeline.kernel.errors import log


def uses_bfloat16(cfg: Config, device: torch.device) -> bool:
    if cfg.get("precision") != "bfloat16":
        return False
    from pipeline.fused.bfloat16 import has_bfloat16

    if not (is_possible := device.type != "mps" and has_bfloat16(device)):
        log.warning("precision: this %s has no bfloat16 arithmetic, so products stay in float32.", device.type.upper())
    return is_possible


def at_precision(is_in_bfloat16: bool) -> AbstractContextManager[object]:
    if not is_in_bfloat16:
        return nullcontext()
    from pipeline.fused.bfloat16 import Bfloat16Products

    return Bfloat16Products()
