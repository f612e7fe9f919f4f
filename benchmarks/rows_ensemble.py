"""QEnsemble's loop over members, beside the same members fused into batched products."""

from __future__ import annotations

from functools import partial

import torch
from harness import Contest, Row
from tensordict import TensorDict
from torch import nn
from torchrl.modules import MLP

import trl_modules as tm


def contest(size, device):
    make = partial(MLP, 32, 1, num_cells=[256, 256], activation_class=nn.ReLU, device=device)
    ensemble = tm.QEnsemble.from_factory(make, size, in_keys=["x"], out_key="value")
    data = TensorDict(x=torch.randn(256, 32), batch_size=[256], device=device)
    layers = [
        [
            torch.stack([getattr(m[i], name) for m in ensemble.members])
            for name in ("weight", "bias")
        ]
        for i in (0, 2, 4)
    ]

    def fused():
        h = data["x"].expand(size, -1, -1)
        for index, (weight, bias) in enumerate(layers):
            h = torch.baddbmm(bias[:, None], h.relu() if index else h, weight.mT)
        return h.mean(0)

    def check():
        torch.testing.assert_close(ensemble(data)["value"], fused())

    return Contest(partial(ensemble, data), fused, None, check)


ROWS = [
    Row(
        f"QEnsemble, {n} members of 2 x 256, batch 256",
        "batched products",
        None,
        partial(contest, n),
    )
    for n in (2, 10)
]
