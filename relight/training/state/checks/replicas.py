"""Finds a rank that has computed a wrong bit, by comparing DDP's replicas before each save.

DDP gives every rank the same gradients, so equal weights stay equal to the last bit. A program may
mean them to differ, so only what was equal after its first step is held to that.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from relight.schema.errors import PeerCorrupted, ReplicaCorrupted, ReplicasDiffer
from relight.schema.wording import ranks_named
from relight.training import torch_internals
from relight.training.session import current, warn
from relight.training.state.fingerprints import checksum
from relight.training.state.parts import wrappers


class Digest(NamedTuple):
    """What one rank tells the others about its replica."""

    checksums: dict[str, int]
    """By object."""
    rates: list[float]
    is_synchronised: bool


class Replicas:
    def __init__(self, objects: Mapping[str, Any], equal: Collection[str] | None = None) -> None:
        """`equal` names the objects that the ranks agreed on, if a restored checkpoint says."""
        session, targets = current(), {k: wrappers.unprepared(v) for k, v in objects.items()}
        modules = {k: v for k, v in targets.items() if isinstance(v, torch.nn.Module)}
        self._ddps = {name: wrappers.replicated(module) for name, module in modules.items()}
        self._optimizers = {
            k: v for k, v in targets.items() if isinstance(v, torch.optim.Optimizer)
        }
        is_compared = session.compares_replicas and session.context.world_size > 1
        self._equal = equal if is_compared and any(self._ddps.values()) else ()
        self._is_synchronised = True
        for optimizer in self._optimizers.values() if self._equal != () else ():
            if torch_internals.has_step_hooks(optimizer):
                optimizer.register_step_pre_hook(lambda *_: self._note_update())

    def end_step(self) -> None:
        """Every rank calls this after each step. After the first, it learns what is equal."""
        if self._equal is None:
            self._equal = [*self._ddps, *self._optimizers]
            digests = current().gather(self.digest())
            # All or none: Adam's first update may be equal on ranks whose gradients were not.
            if any(len(_groups(digests, name)) > 1 for name in self._equal):
                self._equal = ()

    def digest(self) -> Digest:
        parameters = {name: list(_averaged(ddps)) for name, ddps in self._ddps.items()}
        replicated = {id(each) for of_module in parameters.values() for each in of_module}
        tensors, rates = dict[str, list[Any]](parameters), []
        for name, optimizer in self._optimizers.items() if self._equal else ():
            groups = optimizer.param_groups
            ours = (p for group in groups for p in group["params"] if id(p) in replicated)
            tensors[name] = [value for p in ours for value in optimizer.state.get(p, {}).values()]
            rates += [float(group["lr"]) for group in groups if "lr" in group]
        checksums = {
            name: _checksum(tensors[name]) for name in self._equal or () if name in tensors
        }
        return Digest(checksums, rates, self._is_synchronised)

    def compare(self, digests: Sequence[Digest], step: int) -> None:
        """Raises on every rank if they differ, in such a way that the odd one is the cause."""
        names = [name for name in digests[0].checksums if len(_groups(digests, name)) > 1]
        if not names:
            return
        if any(each.rates != digests[0].rates for each in digests):
            warn(
                "the ranks' learning rates differ, so their weights drift apart. If the schedule "
                "follows a metric, give every rank the same value of it."
            )
        elif all(each.is_synchronised for each in digests):
            raise _error(names, _groups(digests, names[0]), step)
        self._equal = ()

    def _note_update(self) -> None:
        """An update after `no_sync`, as in local SGD, is meant to set the ranks apart."""
        ddps = (ddp for of_module in self._ddps.values() for ddp in of_module)
        self._is_synchronised &= not any(map(torch_internals.may_skip_all_reduce, ddps))


def _averaged(ddps: Sequence[Any]) -> Iterator[torch.Tensor]:
    """The parameters whose gradients DDP makes equal."""
    for ddp in ddps:
        named = ddp.module.named_parameters()
        yield from (each for name, each in named if name not in ddp.parameters_to_ignore)


def _checksum(values: Sequence[Any]) -> int:
    """Sum each tensor's words, on its own device. No single flipped bit escapes that."""
    plain = (v for v in values if type(v) in (torch.Tensor, torch.nn.Parameter))
    return checksum([tensor for tensor in plain if tensor.layout == torch.strided])


def _groups(digests: Sequence[Digest], name: str) -> list[list[int]]:
    """The ranks that agree with one another on this object, the largest group first."""
    ranks = defaultdict(list)
    for rank, digest in enumerate(digests):
        ranks[digest.checksums.get(name)].append(rank)
    return sorted(ranks.values(), key=len, reverse=True)


def _error(names: Sequence[str], groups: Sequence[list[int]], step: int) -> Exception:
    largest, *others = groups
    odd, what = [rank for group in others for rank in group], " and ".join(names)
    then = (
        "so nothing was saved. A fault of the hardware can do that. If your code sets the ranks "
        "apart on purpose, set checkpoint.compare_replicas to false."
    )
    if len(largest) <= len(odd):
        return ReplicasDiffer(
            f"{ranks_named(largest + odd)} disagree on {what} at step {step}, {then}"
        )
    kind = ReplicaCorrupted if current().context.rank in odd else PeerCorrupted
    return kind(
        f"the {what} of {ranks_named(odd)} differed from the others' at step {step}, {then}"
    )
