"""Picks a program's habits from a seed, and writes the program as Python text."""

import ast
import random
import re
from dataclasses import dataclass, replace
from functools import cached_property
from textwrap import indent

from tests.training.programs.habits import GROUPS, Habit

IMPORTS = {
    "": "copy math random time torch relight",
    "collections": "Counter defaultdict deque",
    "contextlib": "nullcontext",
    "types": "SimpleNamespace",
    "torch": "nn",
    "torch.nn.parallel": "DistributedDataParallel",
    "torch.optim": "lr_scheduler",
    "torch.utils.data": "DataLoader DistributedSampler RandomSampler",
    "tqdm": "tqdm",
    "tests.training.programs.kit": "Meter Net Progress Reader ReplayBuffer Rows Stopper Stream "
    "average endless evaluate shuffled_batches table write",
}
PREAMBLE = """rank, ranks = relight.context().rank, relight.context().world_size
torch.manual_seed(rank)
np.random.seed(rank)
random.seed(rank)"""


@dataclass(frozen=True)
class Program:
    seed: int
    ranks: int
    habits: tuple[Habit, ...]
    """One of each group."""

    @classmethod
    def from_seed(cls, seed, ranks=1):
        pick, habits = random.Random(seed), []
        for group in GROUPS:
            fitting = _fitting(group, habits, ranks)
            habits += pick.choices(fitting, [each.weight for each in fitting])
        return cls(seed, ranks, tuple(habits))

    def plainer(self, index):
        """The program with the plainest habit of this group, and of those that then do not fit."""
        habits = []
        for group, habit in zip(GROUPS, self.habits, strict=True):
            fitting = _fitting(group, habits, self.ranks)
            habits.append(habit if habit in fitting and len(habits) != index else fitting[0])
        return replace(self, habits=tuple(habits))

    @property
    def names(self):
        return [each.name for each in self.habits if each.name]

    @cached_property
    def tags(self):
        return _tags(self.habits, self.ranks)

    @cached_property
    def text(self):
        body = ast.unparse(ast.parse(self._placed()))
        used = _names(body)
        imports = ["import numpy as np"]
        for module, names in IMPORTS.items():
            if wanted := ", ".join(name for name in names.split() if name in used):
                imports.append(f"from {module} import {wanted}" if module else f"import {wanted}")
        return _lines(*imports) + f"\n\n{body}\n"

    def _code(self, slot):
        """What the habits do at this place in the program."""
        habits = [each for each in self.habits if getattr(each, slot)]
        if slot == "below":
            habits.sort(key=lambda habit: self._pick(habit).random())
        code = _lines(
            *(
                re.sub(r"\bAT\b", str(self._pick(each).randint(2, 10)), getattr(each, slot))
                for each in habits
            )
        )
        workers = f", num_workers=2, persistent_workers={'persistent' in self.tags}"
        for word, meaning in {
            ", SEED": ", seed=7" if "seed" in self.tags else "",
            ", WORKERS": workers if "workers" in self.tags else "",
            "FREEZES": str("freeze" in self.tags),
            "TRAINED": "net.head" if "group" in self.tags else "net",
        }.items():
            code = code.replace(word, meaning)
        return code

    def _pick(self, habit):
        return random.Random(f"{self.seed}/{habit.name}")

    def _set_up(self):
        handed = "".join(f", {name}={name}" for name in self._code("hands_over").split())
        state = f"state = relight.State(model=model{handed})"
        return _lines(PREAMBLE, self._code("set_up"), state, self._code("after_state"))

    def _end(self):
        shown = ["net", "state.step", *self._code("shows").split()]
        rate = "write('rate', optimizer.param_groups[0]['lr'])"
        return _lines(self._code("end"), rate, *(f"write({each!r}, {each})" for each in shown))

    def _one_loop(self):
        """Without epochs, every third step does what would begin or end an epoch."""
        code = self._code
        once = [each for each in code("opening").splitlines() if not each.startswith("bar =")]
        begins, ends = _lines(code("above"), *once), _lines(code("closing"), code("below"))
        step = _lines(
            code("before"),
            "epoch = (step - 1) // 3" if "epoch" in _names(ends) else "",
            begins and _block("if step % 3 == 1:", begins),
            code("update"),
            code("after"),
            ends and _block("if step % 3 == 0:", ends),
            "state.advance()" if "own" in self.tags else "",
        )
        return _lines(code("opening"), _block(code("loop"), step))

    def _inner_loop(self):
        code = self._code
        step = _block(code("loop"), code("before"), code("update"), code("after"))
        return _lines(code("opening"), step, code("closing"))

    def _epochs(self, inner):
        epochs = "range(4)" if "range" in self.tags else "state.epochs(4)"
        return _block(f"for epoch in {epochs}:", self._code("above"), inner, self._code("below"))

    def _placed(self):
        """The program's code, in the functions or the class that its place asks for."""
        place, set_up, end = self.habits[1].name.split()[0], self._set_up(), self._end()
        shared, helper = _names(set_up, ast.Store), ""
        if "helper" in self.tags:
            helper, call = self._helper(place, shared)
            loop = self._epochs(call)
        else:
            loop = self._epochs(self._inner_loop()) if "epochs" in self.tags else self._one_loop()
        if place == "script":
            return _lines(helper, set_up, loop, end)
        if place == "method":
            made, fit = _block("def __init__(self):", set_up), _block("def fit(self):", loop, end)
            trainer = _OnSelf(shared).visit(ast.parse(_block("class Trainer:", made, helper, fit)))
            return _lines(ast.unparse(trainer), "Trainer().fit()")
        if place == "globals":
            train = _block("def train():", _declared("global", shared, loop), loop, end)
            return _lines(set_up, helper, train, "train()")
        if place == "closure":
            return _lines(_block("def train():", set_up, helper, loop, end), "train()")
        return _lines(helper, _block("def train():", set_up, loop, end), "train()")

    def _helper(self, place, shared):
        """A function that holds the inner loop, and the line that calls it."""
        inner, passed = self._inner_loop(), shared if place == "function" else set()
        known = _names(self._code("above"), ast.Store) - shared | {"epoch"}
        if place == "script":
            passed = shared & _names(inner, ast.Store)
        arguments = ", ".join(sorted(_names(inner) & (known | passed)))
        results = ", ".join(sorted(_names(inner, ast.Store) & ({"score"} | passed)))
        keyword = {"globals": "global", "closure": "nonlocal"}.get(place)
        first, owner = ("self, ", "self.") if place == "method" else ("", "")
        helper = _block(
            f"def run_epoch({first}{arguments}):",
            _declared(keyword, shared, inner) if keyword else "",
            inner,
            results and f"return {results}",
        )
        return helper, f"{results and f'{results} = '}{owner}run_epoch({arguments})"


class _OnSelf(ast.NodeTransformer):
    def __init__(self, names):
        self.names = names

    def visit_Name(self, node):
        is_shared = node.id in self.names
        return ast.Attribute(ast.Name("self"), node.id, node.ctx) if is_shared else node


def _tags(habits, ranks):
    return {tag for each in habits for tag in each.gives.split()} | {"ranks" * (ranks > 1)}


def _fitting(group, earlier, ranks):
    tags = _tags(earlier, ranks)
    return [
        habit
        for habit in group
        if all((tag.lstrip("-") in tags) != tag.startswith("-") for tag in habit.needs.split())
    ]


def _names(code, use=ast.expr_context):
    """The variables that the code uses in this way, apart from those of its comprehensions."""
    nodes = list(ast.walk(ast.parse(code)))
    targets = [each.target for each in nodes if isinstance(each, ast.comprehension)]
    inner = {node for target in targets for node in ast.walk(target)}
    names = (each for each in nodes if isinstance(each, ast.Name) and each not in inner)
    return {each.id for each in names if isinstance(each.ctx, use)}


def _declared(keyword, shared, code):
    names = ", ".join(sorted(shared & _names(code, ast.Store)))
    return names and f"{keyword} {names}"


def _lines(*pieces):
    return "\n".join(filter(None, pieces))


def _block(head, *pieces):
    return f"{head}\n{indent(_lines(*pieces), '    ')}"
