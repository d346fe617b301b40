"""What differs between torch's devices."""

import torch

WITHOUT_FLOAT64 = ("mps",)


def why_missing(device: torch.device) -> str | None:
    """Say why torch can't use this device, or return None if it can."""
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        return f"torch sees {torch.cuda.device_count()} GPUs"
    if device.type == "mps" and not torch.backends.mps.is_available():
        return "torch sees no Apple GPU"
    return None


def dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype, or float32 in place of a float64 that the device does not have."""
    return torch.float32 if dtype is torch.float64 and device.type in WITHOUT_FLOAT64 else dtype
