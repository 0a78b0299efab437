"""Finds a rank that has computed a wrong bit, by comparing DDP's replicas before each save.

DDP gives every rank the same gradients, so equal weights stay equal to the last bit. A program may
mean them to differ, so only what was equal after its first step is held to that. A later
difference is the program's if DDP had no part in those weights, or if it comes back in the retry.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from relight.errors import PeerCorrupted, ReplicaCorrupted, ReplicasDiffer
from relight.training import torch_internals
from relight.training.session import current, warn
from relight.training.state.fingerprints import checksum
from relight.training.state.parts import wrappers
from relight.wording import ranks_named

PIECES = 16
"""Into how many a tensor that differs is cut. A flipped bit changes one of them."""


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
        self._ddps = [ddp for module in modules.values() for ddp in wrappers.replicated(module)]
        self._weights = {name: wrappers.kept_equal(module) for name, module in modules.items()}
        self._frozen = {name for name, each in self._named().items() if not each.requires_grad}
        self._optimizers = {
            k: v for k, v in targets.items() if isinstance(v, torch.optim.Optimizer)
        }
        is_compared = session.compares_replicas and session.context.world_size > 1
        if any(each and name not in (equal or ()) for name, each in self._weights.items()):
            equal = None  # a part of it may be equal still
        self._equal = equal if is_compared and self._ddps else ()
        restored = session.restore() if self._equal != () else None
        self._agreed_at = restored.step if restored else 0
        self._is_synchronised = True
        for optimizer in self._optimizers.values() if self._equal != () else ():
            if torch_internals.has_step_hooks(optimizer):
                optimizer.register_step_pre_hook(lambda *_: self._note_update())

    def end_step(self) -> None:
        """Every rank calls this after each step. After the first, it learns what is equal."""
        if self._equal is None:
            self._equal = [*self._weights, *self._optimizers]
            # All or none: Adam's first update may be equal on ranks whose gradients were not.
            if _differing(current().gather(self.digest())) and not self._leave_out(self._spread()):
                self._equal = ()

    def digest(self) -> Digest:
        tensors: dict[str, list[Any]] = {k: list(v.values()) for k, v in self._weights.items()}
        rates = []
        for name, optimizer in self._optimizers.items() if self._equal else ():
            groups = optimizer.param_groups
            states = (optimizer.state.get(each, {}) for each in self._named().values())
            tensors[name] = [value for state in states for value in state.values()]
            rates += [float(group["lr"]) for group in groups if "lr" in group]
        checksums = {
            name: _checksum(tensors[name]) for name in self._equal or () if name in tensors
        }
        return Digest(checksums, rates, self._is_synchronised)

    def compare(self, digests: Sequence[Digest], step: int) -> None:
        """Raises on every rank if they differ, in such a way that the odd one is the cause."""
        agreed_at, self._agreed_at = self._agreed_at, step
        if not (names := _differing(digests)):
            return
        if any(each.rates != digests[0].rates for each in digests):
            warn(
                "the ranks' learning rates differ, so their weights drift apart. If the schedule "
                "follows a metric, give every rank the same value of it."
            )
        elif all(each.is_synchronised for each in digests):
            if self._leave_out(self._spread()):
                return
            spread = self._spread()
            # What looks like one flipped bit has to come back twice, as a second flip may follow.
            earlier = sum(agreed_at < each for each in current().replicas_differed_at)
            if unfrozen := self._unaveraged(spread):
                why = f"DDP does not average {unfrozen[0]}, which was frozen when DDP was made"
            elif earlier > (spread.total() <= 1):
                why = f"{next(iter(spread), names[0])} differs again in the retry"
            else:
                raise _error(names, _groups(digests, names[0]), step)
            warn(f"the program sets the ranks apart: {why}. They are no longer compared.")
        self._equal = ()

    def _named(self) -> dict[str, torch.Tensor]:
        return {f"{k}.{key}": each for k, v in self._weights.items() for key, each in v.items()}

    def _spread(self) -> Counter[str]:
        """In how many of its pieces each weight differs. Every rank calls this."""
        named = self._named()
        names = _unequal({name: _checksum([each]) for name, each in named.items()})
        cut = {name: named[name].detach().flatten().tensor_split(PIECES) for name in names}
        pieces = {(k, i): _checksum([each]) for k in cut for i, each in enumerate(cut[k])}
        return Counter(name for name, _ in _unequal(pieces))

    def _unaveraged(self, spread: Counter[str]) -> list[str]:
        """The weights that were frozen at the start, and differ too widely for a flipped bit."""
        wide = [name for name in spread if spread[name] > PIECES // 4]
        return current().gather([name for name in wide if name in self._frozen])[0]

    def _leave_out(self, spread: Counter[str]) -> bool:
        """Stop comparing frozen weights that the program edits. True if all else is equal."""
        if not (edited := self._unaveraged(spread)):
            return False
        if any(current().gather(any(self._named()[name].requires_grad for name in edited))):
            return False
        for name, weights in self._weights.items():
            self._weights[name] = {k: v for k, v in weights.items() if f"{name}.{k}" not in edited}
        warn(f"the program changes {edited[0]} on some ranks only, so it is no longer compared.")
        return not _differing(current().gather(self.digest()))

    def _note_update(self) -> None:
        """An update after `no_sync`, as in local SGD, is meant to set the ranks apart."""
        self._is_synchronised &= not any(map(torch_internals.may_skip_all_reduce, self._ddps))


def _unequal(values: Mapping[Any, int]) -> list[Any]:
    """The keys whose values differ between the ranks. Every rank calls this."""
    first, *others = current().gather(values)
    return [key for key in first if any(each.get(key) != first[key] for each in others)]


def _differing(digests: Sequence[Digest]) -> list[str]:
    return [name for name in digests[0].checksums if len(_groups(digests, name)) > 1]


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
        "so nothing was saved. A fault of the hardware can do that. If the difference comes "
        "back in the retry, it is the program's, and the run trains on."
    )
    if len(largest) <= len(odd):
        return ReplicasDiffer(
            f"{ranks_named(largest + odd)} disagree on {what} at step {step}, {then}"
        )
    kind = ReplicaCorrupted if current().context.rank in odd else PeerCorrupted
    return kind(
        f"the {what} of {ranks_named(odd)} differed from the others' at step {step}, {then}"
    )
