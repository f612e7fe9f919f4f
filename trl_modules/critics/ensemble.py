"""Any number of Q networks behind one keyed module."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, dispatch
from torch import Tensor, nn

from trl_modules._core.checks import check_int
from trl_modules._core.keys import Key, check_key, optional_key, read

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda q: q.mean(0),
    "min": lambda q: q.amin(0),
    "max": lambda q: q.amax(0),
    "mix": lambda q: 0.75 * q.amin(0) + 0.25 * q.amax(0),
    "none": lambda q: q.movedim(0, -2),
}


class QEnsemble(TensorDictModuleBase):
    """Runs several Q networks on the same inputs, and reduces their values.

    Members may differ in architecture. Each is called with the `in_keys` entries in order, the
    batch dimensions flattened to one, so convolutions work on any batch shape. A discrete
    member returns `[rows, actions]`; a continuous one also reads the action, and returns
    `[rows, 1]`.

    Args:
        members: the networks. They may share an encoder.
        in_keys: what each member is called with. A key that names a group gives a TensorDict.
        out_key: where the values go, `[..., actions]` or `[..., 1]`.
        reduction: `"mean"`, `"min"`, `"max"`, `"mix"` (0.75 min + 0.25 max), or `"none"`, which
            puts the members on a new axis before the last.
        subset_size: run and reduce only this many members, drawn anew at each call (REDQ).
        std_key: where to write the population standard deviation of the members that ran.

    Examples:
        >>> ensemble = QEnsemble.from_factory(
        ...     lambda: nn.Linear(4, 3), 5, in_keys=["observation"], out_key="action_value",
        ...     reduction="min", std_key="action_value_std",
        ... )
        >>> td = ensemble(TensorDict(observation=torch.randn(8, 4), batch_size=[8]))
        >>> td["action_value"].shape, td["action_value_std"].shape
        (torch.Size([8, 3]), torch.Size([8, 3]))
    """

    def __init__(
        self,
        members: Iterable[nn.Module],
        *,
        in_keys: list[Key],
        out_key: Key,
        reduction: str = "mean",
        subset_size: int | None = None,
        std_key: Key | None = None,
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(_check_members(members))
        if reduction not in _REDUCTIONS:
            raise ValueError(
                f"Unknown reduction {reduction!r}. Use one of {', '.join(map(repr, _REDUCTIONS))}."
            )
        if subset_size is not None:
            subset_size = check_int("subset_size", subset_size)
        if subset_size is not None and subset_size > self.size:
            raise ValueError(
                f"subset_size must be at most the {self.size} members, found {subset_size}."
            )
        if not isinstance(in_keys, list) or not in_keys:
            raise TypeError(
                f"in_keys must be a list of keys, such as ['observation'], found {in_keys!r}."
            )
        self.reduction, self.subset_size = reduction, subset_size
        self.out_key = check_key("out_key", out_key)
        self.std_key = optional_key("std_key", std_key)
        if self.std_key == self.out_key:
            raise ValueError(f"std_key and out_key are both {out_key!r}. Give each its own key.")
        self.in_keys = [check_key("in_keys", key) for key in in_keys]
        self.out_keys = [key for key in (self.out_key, self.std_key) if key is not None]

    @classmethod
    def from_factory(cls, make_member: Callable[[], nn.Module], size: int, **kwargs: Any) -> Self:
        """Calls `make_member` `size` times. Other arguments are the constructor's."""
        if isinstance(make_member, nn.Module):
            raise TypeError("make_member is a network. Pass a function that builds a new one.")
        ensemble = cls([make_member() for _ in range(check_int("size", size))], **kwargs)
        if size > 1 and _same_weights(ensemble.members[0], ensemble.members[1]):
            raise ValueError(
                "make_member gave members with equal weights, which would stay equal. Build a "
                "new network in each call, rather than copying one or setting a seed."
            )
        return ensemble

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.members)

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        members = None
        if self.subset_size is not None:
            # Outside any vmap, whose copies of the batch must all run the same members.
            with torch._C._DisableFuncTorch():
                members = torch.randperm(self.size, device="cpu")[: self.subset_size].tolist()
        values = self.member_values(tensordict, members)
        tensordict.set(self.out_key, _REDUCTIONS[self.reduction](values))
        if self.std_key is not None:
            tensordict.set(self.std_key, values.std(0, correction=0))
        return tensordict

    def member_values(
        self, tensordict: TensorDictBase, members: Sequence[int] | None = None
    ) -> Tensor:
        """The values of `members` (all, by default), members first. Writes nothing."""
        batch = tensordict.batch_size
        rows = batch.numel()
        inputs = [self._read(tensordict, key) for key in self.in_keys]
        if len(batch) != 1:
            inputs = [x.reshape(rows, *x.shape[len(batch) :]) for x in inputs]
        indices = range(self.size) if members is None else members
        outputs = [self.members[index](*inputs) for index in indices]
        for index, output in zip(indices, outputs, strict=True):
            if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != rows:
                found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
                raise ValueError(
                    f"Member {index} must return [{rows}, actions], or [{rows}, 1] for continuous "
                    f"actions, found {found}."
                )
            if output.shape != outputs[0].shape:
                raise ValueError(
                    f"Members must return one shape, but member {indices[0]} gave "
                    f"{list(outputs[0].shape)} and member {index} gave {list(output.shape)}."
                )
        return torch.stack(outputs).reshape(len(outputs), *batch, *outputs[0].shape[1:])

    def _read(self, tensordict: TensorDictBase, key: Key) -> Tensor | TensorDictBase:
        entry = tensordict.get(key, None)
        if isinstance(entry, Tensor | TensorDictBase):
            return entry
        return read(tensordict, key, self, "in_keys")

    def keyed_members(self, out_key: Key = "state_action_value") -> list[TensorDictModule]:
        """The members as the list of critics that `SACLoss` and `TD3Loss` take.

        Pass `num_qvalue_nets=ensemble.size` too. Those losses train stacked copies of the
        weights: `load_stacked` brings them back.
        """
        return [TensorDictModule(member, self.in_keys, [out_key]) for member in self.members]

    @torch.no_grad()
    def load_stacked(self, params: TensorDictBase) -> None:
        """Copies into the members the `qvalue_network_params` of a loss over `keyed_members()`."""
        if params.batch_size != (self.size,):
            raise ValueError(
                f"params must stack this ensemble's {self.size} members, found batch size "
                f"{list(params.batch_size)}. Pass the loss's qvalue_network_params."
            )
        own = [TensorDict.from_module(member) for member in self.keyed_members()]
        saved = {key: value.shape[1:] for key, value in params.items(True, True)}
        for weights in own:
            shapes = {key: value.shape for key, value in weights.items(True, True)}
            if unfit := [key for key in shapes | saved if shapes.get(key) != saved.get(key)]:
                raise ValueError(
                    f"params does not fit the members at {unfit[0]!r}. Pass the "
                    "qvalue_network_params of a loss built from this ensemble's keyed_members()."
                )
        for index, weights in enumerate(own):
            for key, value in weights.items(True, True):
                value.copy_(params.get(key)[index])


def _check_members(members: Iterable[nn.Module]) -> list[nn.Module]:
    if isinstance(members, nn.Module) and not isinstance(members, nn.ModuleList):
        raise TypeError("members is one network. Pass a list, or use QEnsemble.from_factory.")
    members = list(members)
    if not members:
        raise ValueError("members is empty. An ensemble needs at least one network.")
    seen: dict[frozenset[int], int] = {}
    for index, member in enumerate(members):
        if not isinstance(member, nn.Module) or isinstance(member, TensorDictModuleBase):
            raise TypeError(
                f"Member {index} must be an nn.Module that takes tensors, found "
                f"{type(member).__name__}. The ensemble reads the keys for it."
            )
        identity = frozenset(map(id, member.parameters())) or frozenset([id(member)])
        if (first := seen.setdefault(identity, index)) != index:
            raise ValueError(
                f"Members {first} and {index} are the same network. Build each on its own, or "
                "use QEnsemble.from_factory."
            )
    return members


def _same_weights(first: nn.Module, second: nn.Module) -> bool:
    pairs = list(zip(first.parameters(), second.parameters(), strict=False))
    return bool(pairs) and all(
        not nn.parameter.is_lazy(a) and not a.is_meta and torch.equal(a, b) for a, b in pairs
    )
