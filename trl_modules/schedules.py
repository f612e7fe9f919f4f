"""Values that change with the number of frames collected, and the settings that hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from trl_modules._core.checks import check_int, check_number, check_range

_CONSTANT, _LINEAR, _EXPONENTIAL = 0, 1, 2
_PER_ENV_BUFFERS = ("start", "end", "current")

Values = float | Tensor | Sequence[float]


class Schedule(nn.Module):
    """The base of `LinearSchedule`, `ExponentialSchedule` and of a module's settings.

    All of its state is in buffers that change in place, and that ``.half()`` does not round.

    Attributes:
        frames: the int64 count of frames so far.
    """

    start: Tensor
    end: Tensor
    current: Tensor
    steps: Tensor
    frames: Tensor
    kind: Tensor
    per_env: Tensor

    def __init__(self, start: Values, end: Values, steps: float, kind: int) -> None:
        super().__init__()
        first, last = _as_values("start", start), _as_values("end", end)
        if first.ndim and last.ndim and first.shape != last.shape:
            raise ValueError(
                f"start has shape {tuple(first.shape)} and end {tuple(last.shape)}. "
                "Give each as one number, or as one value per env."
            )
        first, last = torch.broadcast_tensors(first, last.to(first.device))
        self.register_buffer("start", first.clone())
        self.register_buffer("end", last.clone())
        self.register_buffer("current", first.clone())
        self.register_buffer("steps", first.new_tensor(steps))
        self.register_buffer("frames", first.new_tensor(0, dtype=torch.int64))
        self.register_buffer("kind", first.new_tensor(kind, dtype=torch.int64))
        self.register_buffer("per_env", first.new_tensor(first.ndim > 0, dtype=torch.int64))
        # A module copies a schedule into buffers of its own. The schedule and all such copies
        # share this list, and keep one time.
        self._linked: list[Schedule] = [self]

    @property
    def value(self) -> Tensor:
        """The value now, as a new float64 tensor: 0-d, or with one value per env."""
        return (self.current if self.per_env else self.current.flatten()[0]).clone()

    def step(self, frames: int = 1) -> None:
        """Advances by ``frames``, in constant time."""
        now = int(self.frames) + check_int("frames", frames, minimum=0)
        for schedule in self._linked:
            schedule._go_to(now)

    def __float__(self) -> float:
        return float(self.value)

    def extra_repr(self) -> str:
        return f"value={self.value.tolist()}, frames={int(self.frames)}"

    def _go_to(self, frames: int) -> None:
        self.frames.fill_(frames)
        kind = int(self.kind)
        if kind != _CONSTANT:
            time = frames / float(self.steps)
            share = min(time, 1.0) if kind == _LINEAR else -math.expm1(-time)
            self.current.copy_(torch.lerp(self.start, self.end, share))

    def _reshape(self, shape: torch.Size) -> None:
        for name in _PER_ENV_BUFFERS:
            buffer = getattr(self, name)
            buffer.data = buffer.flatten()[0].expand(shape).clone()

    def _can_reshape(self) -> bool:
        return not (self.current.is_cpu and self.current.is_shared())

    def _unlink(self) -> None:
        self._linked.remove(self)
        self._linked = [self]

    def _same_curve(self, other: Schedule) -> bool:
        for name in ("kind", "steps", "start", "end"):
            mine, theirs = getattr(self, name).cpu(), getattr(other, name).cpu()
            if (mine.ndim and theirs.ndim and mine.shape != theirs.shape) or (mine != theirs).any():
                return False
        return True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_dtype(buffer: Tensor) -> Tensor:
            result = fn(buffer)
            return result if result.dtype == buffer.dtype else buffer.to(result.device)

        return super()._apply(keep_dtype, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Assignment can turn one value into one per env and back, so loading must do so too.
        saved = [state_dict.get(prefix + name) for name in _PER_ENV_BUFFERS]
        shapes = {entry.shape if isinstance(entry, Tensor) else None for entry in saved}
        if len(shapes) == 1 and (shape := shapes.pop()) is not None:
            if not shape:
                for name in _PER_ENV_BUFFERS:
                    state_dict[prefix + name] = state_dict[prefix + name].expand_as(self.current)
            elif not self.current.ndim and self._can_reshape():
                self._reshape(shape)
        super()._load_from_state_dict(state_dict, prefix, *args)
        others = [other for other in self._linked if other is not self]
        if all(not other.current.is_meta and self._same_curve(other) for other in others):
            self.step(0)
        else:
            self._unlink()


class LinearSchedule(Schedule):
    """Goes from ``start`` to ``end`` in a straight line over ``steps`` frames, then stays.

    Args:
        start: the first value: a number, or a tensor with one value per env.
        end: the last value, likewise.
        steps: the number of frames from one to the other.

    Examples:
        >>> schedule = LinearSchedule(1.0, 0.0, 100)
        >>> schedule.step(25)
        >>> float(schedule.value)
        0.75
    """

    def __init__(self, start: Values, end: Values, steps: int) -> None:
        super().__init__(start, end, _length("steps", steps), _LINEAR)


class ExponentialSchedule(Schedule):
    """``end + (start - end) * exp(-frames / decay_steps)``.

    Args:
        start: the first value: a number, or a tensor with one value per env.
        end: the limit, likewise.
        decay_steps: the number of frames in which the distance to ``end`` shrinks by a factor e.

    Examples:
        >>> schedule = ExponentialSchedule(1.0, 0.0, 100)
        >>> schedule.step(100)
        >>> round(float(schedule.value), 4)
        0.3679
    """

    def __init__(self, start: Values, end: Values, decay_steps: float) -> None:
        super().__init__(start, end, _length("decay_steps", decay_steps), _EXPONENTIAL)


class Setting(Schedule):
    """A module's ``eps``, ``temperature`` or ``sigma``: a constant or a schedule, in fixed buffers.

    Args:
        name: the argument's name, for error messages.
        value: a number, one value per env, or a schedule.
        low: the smallest legal value.
        high: the largest legal value.
    """

    def __init__(
        self, name: str, value: Values | Schedule, low: float = 0.0, high: float = math.inf
    ) -> None:
        super().__init__(0.0, 0.0, 1.0, _CONSTANT)
        self.name, self.low, self.high = name, low, high
        self.shape = self.current.shape
        self.assign(value)

    def assign(self, value: Values | Schedule) -> None:
        """Fills the buffers from ``value``. A schedule then keeps time with this setting."""
        if value is self:
            return
        if isinstance(value, Schedule):
            source = value
        else:
            values = _as_values(self.name, value)
            source = Schedule(values, values, 1.0, _CONSTANT)
        check_range(self.name, source.start, self.low, self.high)
        check_range(self.name, source.end, self.low, self.high)
        shape = source.value.shape
        if shape and shape != self.current.shape:
            if not self._can_reshape():
                raise ValueError(
                    f"{self.name} has shape {tuple(self.current.shape)} in memory that workers "
                    f"share, so values of shape {tuple(shape)} would not reach them. Give it that "
                    f"shape before building the collector, or use {self.name}_key."
                )
            self._reshape(shape)
        for name, buffer in self.named_buffers():
            new = getattr(source, name)
            buffer.copy_(new if new.shape == buffer.shape else new.flatten()[0])
        self._unlink()
        if source is value:
            self._linked = source._linked
            self._linked.append(self)

    def _reshape(self, shape: torch.Size) -> None:
        super()._reshape(shape)
        self.shape = shape


def step_schedules(policy: nn.Module, frames: int = 1) -> None:
    """Advances every schedule inside ``policy`` by ``frames``, once each even if it is shared.

    Examples:
        >>> import trl_modules as tm
        >>> selector = tm.EpsGreedySelector(eps=LinearSchedule(1.0, 0.0, 100))
        >>> step_schedules(selector, 50)
        >>> float(selector.eps)
        0.5
    """
    if not isinstance(policy, nn.Module):
        raise TypeError(f"policy must be an nn.Module, got {type(policy).__name__}.")
    frames = check_int("frames", frames, minimum=0)
    clocks = {id(part._linked): part for part in policy.modules() if isinstance(part, Schedule)}
    for schedule in clocks.values():
        schedule.step(frames)


def apex_epsilons(n: int, base: float = 0.4, alpha: float = 7.0) -> Tensor:
    """The Ape-X ladder ``base ** (1 + alpha * i / (n - 1))``: one epsilon for each of ``n`` envs.

    Examples:
        >>> apex_epsilons(3, base=0.5, alpha=2.0)
        tensor([0.5000, 0.2500, 0.1250])
    """
    rungs = torch.linspace(0, 1, check_int("n", n), dtype=torch.float64)
    exponents = 1 + check_number("alpha", alpha, 0.0) * rungs
    return (check_number("base", base, 0.0, 1.0) ** exponents).to(torch.get_default_dtype())


def _as_values(argument: str, value: Any) -> Tensor:
    try:
        if isinstance(value, bool):
            raise TypeError
        values = torch.as_tensor(value, dtype=torch.float64).detach()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{argument} must be a number, a tensor with one value per env or, for a module's "
            f"setting, a LinearSchedule or ExponentialSchedule; got {value!r}."
        ) from None
    if not values.numel():
        raise ValueError(f"{argument} is empty. Give one number, or one value per env.")
    check_range(argument, values, -math.inf, math.inf)
    return values


def _length(argument: str, steps: Any) -> float:
    length = check_number(argument, steps)
    if length <= 0:
        raise ValueError(f"{argument} must be positive, got {steps}. For no change, use a float.")
    return length
