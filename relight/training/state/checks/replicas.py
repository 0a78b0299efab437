"""Finds a rank that has computed a wrong bit, by comparing DDP's replicas before each save.

DDP gives every rank the same gradients, so equal weights stay equal to the last bit. A program may
make its replicas differ on purpose, so they are compared only if they were equal after the first
step. A later difference is blamed on the program, and not on the hardware, if DDP did not average
those weights or if the difference comes back in the retry.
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
"""The number of pieces into which a differing tensor is cut. A flipped bit changes only one."""


class Digest(NamedTuple):
    """What one rank tells the others about its replica."""

    checksums: dict[str, int]
    """One checksum for each compared object, by the object's name."""
    rates: list[float]
    is_synchronised: bool
    """False once this rank has made an update from gradients that DDP may not have averaged."""


class Replicas:
    def __init__(self, objects: Mapping[str, Any], equal: Collection[str] | None = None) -> None:
        """`equal` names the objects that were equal on all ranks in the restored checkpoint."""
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
            equal = None  # Some of its weights may still be equal, so find out after a step.
        self._equal = equal if is_compared and self._ddps else ()
        restored = session.restore() if self._equal != () else None
        self._agreed_at = restored.step if restored else 0
        self._is_synchronised = True

    def note_update(self) -> None:
        """Note an update after `no_sync`, as in local SGD, which makes ranks differ on purpose."""
        if self._equal != ():
            self._is_synchronised &= not any(map(torch_internals.may_skip_all_reduce, self._ddps))

    def end_step(self) -> None:
        """After the first step, find out whether the replicas are equal. Every rank calls this."""
        if self._equal is None:
            self._equal = [*self._weights, *self._optimizers]
            # Compare all objects or none, because Adam's first update may give equal weights on
            # ranks whose gradients differed.
            differing = _differing(current().gather(self.digest()))
            if differing and not self._exclude_edited(self._differing_pieces()):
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
        """Raise on every rank if the replicas differ and the program does not explain that.

        If the program does explain it, stop comparing them, or only the weights that it edits.
        """
        agreed_at, self._agreed_at = self._agreed_at, step
        if not (names := _differing(digests)):
            return
        if any(each.rates != digests[0].rates for each in digests):
            warn(
                "the ranks' learning rates differ, so their weights drift apart. If the schedule "
                "follows a metric, give every rank the same value of it."
            )
        elif all(each.is_synchronised for each in digests):
            if self._exclude_edited(self._differing_pieces()):
                return
            spread = self._differing_pieces()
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

    def _differing_pieces(self) -> Counter[str]:
        """Count for each weight the pieces that differ between ranks. Every rank calls this."""
        named = self._named()
        names = _unequal({name: _checksum([each]) for name, each in named.items()})
        cut = {name: named[name].detach().flatten().tensor_split(PIECES) for name in names}
        pieces = {(k, i): _checksum([each]) for k in cut for i, each in enumerate(cut[k])}
        return Counter(name for name, _ in _unequal(pieces))

    def _unaveraged(self, spread: Counter[str]) -> list[str]:
        """Return the weights that began frozen, and differ too widely for a flipped bit."""
        wide = [name for name in spread if spread[name] > PIECES // 4]
        return current().gather([name for name in wide if name in self._frozen])[0]

    def _exclude_edited(self, spread: Counter[str]) -> bool:
        """Stop comparing the frozen weights that the program edits.

        Return True if there were any, and everything else is equal on all ranks.
        """
        if not (edited := self._unaveraged(spread)):
            return False
        if any(current().gather(any(self._named()[name].requires_grad for name in edited))):
            return False
        for name, weights in self._weights.items():
            self._weights[name] = {k: v for k, v in weights.items() if f"{name}.{k}" not in edited}
        warn(f"the program changes {edited[0]} on some ranks only, so it is no longer compared.")
        return not _differing(current().gather(self.digest()))


def _unequal(values: Mapping[Any, int]) -> list[Any]:
    """Return the keys whose values differ between the ranks. Every rank calls this."""
    first, *others = current().gather(values)
    return [key for key in first if any(each.get(key) != first[key] for each in others)]


def _differing(digests: Sequence[Digest]) -> list[str]:
    return [name for name in digests[0].checksums if len(_groups(digests, name)) > 1]


def _checksum(values: Sequence[Any]) -> int:
    """Hash the plain, dense tensors among the values, each on its own device."""
    plain = (v for v in values if type(v) in (torch.Tensor, torch.nn.Parameter))
    return checksum([tensor for tensor in plain if tensor.layout == torch.strided])


def _groups(digests: Sequence[Digest], name: str) -> list[list[int]]:
    """Group the ranks by their checksum of the named object, with the largest group first."""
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
