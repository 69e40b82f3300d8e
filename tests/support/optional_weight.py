"""A model with a weight that only some packs use. Workers import it from here."""

import torch
from torch import nn

from dflash_pipeline.train.distributed.parallel import Replicated, Sharded
from dflash_pipeline.train.distributed.team import Team


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList()
        self.first = nn.Parameter(torch.empty(2))
        self.optional = nn.Parameter(torch.empty(2))
        self.last = nn.Parameter(torch.empty(2))

    def forward(self, uses_optional):
        total = self.first.sum() + self.last.sum()
        return total + self.optional.sum() if uses_optional else total


def gradients_of_optional_weight(worker, fsdp, steps):
    """One for each step, if this rank owns it. Each use adds 1."""
    team = Team(worker, stall_timeout=60)
    found = []
    with team.joined(needs_group=fsdp):
        model = Model()
        parallel = (Sharded if fsdp else Replicated)(model, worker, team.device)
        for step in steps:
            packs = step[worker.rank]
            for number, uses_optional in enumerate(packs):
                parallel.before_pack(first=number == 0, last=number == len(packs) - 1)
                model(uses_optional).backward()
            gradients = parallel.collect()
            if "optional" in gradients:
                found.append(gradients["optional"].mean().item())
    return found
