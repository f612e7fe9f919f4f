"""Keeping an action inside its bounds when it is rounded to a shorter dtype."""

import torch
from torch import Tensor


def cast_within(value: Tensor, low: Tensor, high: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `value` to `dtype`, clamped to the numbers of that dtype that lie in the bounds."""
    if dtype.itemsize >= 4:
        return value.to(dtype).clamp(low.to(dtype), high.to(dtype))
    # bfloat16 rounds a bound of 0.3 up to 0.30078, an action that an env may refuse.
    near_low, near_high = low.to(dtype), high.to(dtype)
    low = torch.where(near_low < low, near_low.nextafter(near_high), near_low)
    high = torch.where(near_high > high, near_high.nextafter(near_low), near_high)
    return value.to(dtype).clamp(low, high)
