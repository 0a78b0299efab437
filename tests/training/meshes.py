"""One small model, trained on each kind of mesh. Forked ranks and whole runs import this."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import relight

WIDTH, BATCH = 6, 8
DATA = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(1))
ADAM = {"lr": 0.01, "eps": 1e-3, "foreach": False}
FLAT = dcp.StateDictOptions(flatten_optimizer_state_dict=True)


class Block(nn.Module):
    """Its sizes leave some ranks a smaller piece, and some an empty one."""

    def __init__(self, index, dropout):
        super().__init__()
        torch.manual_seed(index)
        self.norm, self.dropout = nn.LayerNorm(WIDTH, bias=False), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh() * self.gain))


class Blocks(nn.ModuleDict):
    def forward(self, x):
        for block in self.values():
            x = block(x)
        return x


class Container(torch.optim.Optimizer):
    """An optimizer that steps another, and keys its state by name."""

    def __init__(self, model, lr=ADAM["lr"]):
        self.model = model
        self.optimizers = [torch.optim.AdamW(model.parameters(), **ADAM | {"lr": lr})]
        super().__init__(model.parameters(), {"lr": lr})

    def step(self):
        self.optimizers[0].step()

    def state_dict(self):
        return dcp.get_optimizer_state_dict(self.model, self.optimizers[0], options=FLAT)

    def load_state_dict(self, state):
        dcp.set_optimizer_state_dict(self.model, self.optimizers[0], state, options=FLAT)


class Holder:
    """An object whose optimizer has no state, and so no sharded tensor, before its first step."""

    def __init__(self, model):
        self.inner = torch.optim.AdamW(model.parameters(), **ADAM)
        self.step = lambda: self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


@functools.cache
def mesh_of(**sizes):
    return dist.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def over_tensors(block, mesh):
    """The norm is outside the plan. The gain is replicated, so its gradient is a partial sum."""
    up, down = ColwiseParallel(use_local_output=False), RowwiseParallel()
    parallelize_module(block, mesh, {"up": up, "down": down})
    block.gain = nn.Parameter(distribute_tensor(block.gain.detach(), mesh, [Replicate()]))


def train(
    *,
    pp=1,
    tp=1,
    wrap="fsdp",
    optimizer="adam",
    stages_a_rank=1,
    keys="own",
    experts=None,
    batch_norm=False,
    dropout=0.0,
    seed=None,
    accumulates=False,
    evaluates=False,
    steps=3,
    after_step=lambda step: None,
):
    """Train with the remaining ranks as data-parallel ones. Return this rank's whole tensors."""
    context = relight.context()
    mesh = mesh_of(pp=pp, dp=context.world_size // (pp * tp), tp=tp)
    if pp * tp > 1:
        relight.set_data_parallel_group(mesh["dp"])
    count, stages = pp * stages_a_rank, {}
    length = max(count, 2) // count
    for stage in range(mesh["pp"].get_local_rank(), count, pp):
        indices = range(stage * length, (stage + 1) * length)
        first = indices[0] if keys == "alike" else 0
        stages[stage] = Blocks({str(i - first): Block(i, dropout) for i in indices})
    for blocks in stages.values():
        for block in blocks.values() if batch_norm else ():
            block.norm = nn.BatchNorm1d(WIDTH)
        _parallelize(blocks, mesh, wrap, experts)
    wrapped = {i: _with_ddp(each, mesh) if wrap == "ddp" else each for i, each in stages.items()}
    optimizers = {stage: _optimizer(optimizer, each, mesh) for stage, each in stages.items()}
    suffix = {stage: stage if stages_a_rank > 1 else "" for stage in stages}
    objects = {f"model{suffix[stage]}": each for stage, each in wrapped.items()}
    objects |= {f"optimizer{suffix[stage]}": each for stage, each in optimizers.items()}
    schedule = _schedule(wrapped, count, mesh) if pp > 1 else None
    if evaluates:
        with torch.no_grad():  # FSDP2 leaves the root's parameters whole after this
            wrapped[0](DATA)
    torch.manual_seed(context.dp_rank)
    sampler = relight.Sampler(len(DATA), BATCH)
    state = relight.State(**objects)
    for step in state.steps(steps, seed=seed):
        inputs, is_update = DATA[sampler.indices(step)], not accumulates or step == steps
        if accumulates == "unreduced":
            stages[0].set_requires_gradient_sync(is_update)
        elif accumulates == "within replicas":
            stages[0].set_requires_all_reduce(is_update)
        if schedule:
            given = [inputs] if 0 in stages else []
            schedule.step(*given, target=inputs if count - 1 in stages else None)
        else:
            _loss(wrapped[0](inputs), inputs).backward()
        for stage, each in optimizers.items() if is_update else ():
            each.step()
            stages[stage].zero_grad()
        if evaluates:
            with torch.no_grad():
                wrapped[0](DATA)
        after_step(step)
        if step == steps:
            break  # no test reads the last step's save, which is slow
    return {
        key: (each.full_tensor() if hasattr(each, "full_tensor") else each).flatten().tolist()
        for stage, blocks in stages.items()
        for key, each in _by_block(blocks, stage * length if keys == "alike" else 0)
    }


def _optimizer(kind, model, mesh):
    match kind:
        case "adam":
            return torch.optim.AdamW(model.parameters(), **ADAM)
        case "sgd":
            return torch.optim.SGD(model.parameters(), 0.01, 0.9, foreach=False)
        case "zero":
            group = mesh["dp"].get_group()
            return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, group, **ADAM)
    return kind(model)


def _by_block(blocks, first):
    for key, tensor in blocks.state_dict().items():
        index, _, rest = key.partition(".")
        yield f"{int(index) + first}.{rest}", tensor


def _loss(outputs, inputs):
    return (outputs - inputs.flip(1)).square().mean()


def _parallelize(blocks, mesh, wrap, experts):
    for block in blocks.values() if mesh["tp"].size() > 1 else ():
        over_tensors(block, mesh["tp"])
    own = set(_add_experts(blocks, experts)) if experts else set()
    if wrap == "ddp":
        ignored = [name for name, each in blocks.named_parameters() if each in own]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(blocks, ignored)
    elif wrap:
        shared = mesh_of(replicate=2, shard=2) if wrap == "hsdp" else mesh["dp"]
        for module in (*list(blocks.values())[1:], blocks):
            fully_shard(module, mesh=shared, ignored_params=own)


def _add_experts(blocks, kind):
    """Give each rank weights of its own, as a plain tensor or as a piece of one tensor."""
    rank, world = dist.get_rank(), mesh_of(ep=dist.get_world_size())
    weights = torch.linspace(0.5, 1.5, world.size() * WIDTH).view(-1, WIDTH)
    sharded = distribute_tensor(weights, world, [Shard(0)])
    blocks["0"].expert = nn.Parameter(sharded if kind == "sharded" else weights[rank].clone())

    def scale(block, inputs, outputs):
        return outputs * (block.expert.to_local() if kind == "sharded" else block.expert)

    blocks["0"].register_forward_hook(scale)
    return [blocks["0"].expert]


def _with_ddp(blocks, mesh):
    return DistributedDataParallel(blocks, process_group=mesh["dp"].get_group())


def _schedule(modules, count, mesh):
    device, group = torch.device("cpu"), mesh["pp"].get_group()
    stages = [
        pipelining.PipelineStage(module, index, count, device, group=group)
        for index, module in modules.items()
    ]
    if len(stages) > 1:
        return pipelining.ScheduleInterleaved1F1B(stages, 2, _loss)
    return pipelining.ScheduleGPipe(stages[0], 2, _loss)


MESHES = {
    "fsdp, evaluated before each save": {"evaluates": True},
    "hsdp": {"wrap": "hsdp", "seed": 0},
    "tp": {"tp": 4, "wrap": None, "optimizer": "sgd", "seed": 0},
    "tp with carried gradients": {"tp": 4, "wrap": None, "accumulates": True},
    "fsdp over tp": {"tp": 2},
    "fsdp over tp with unreduced gradients": {"tp": 2, "accumulates": "unreduced"},
    "hsdp with half-reduced gradients": {"wrap": "hsdp", "accumulates": "within replicas"},
    "fsdp over tp with a container": {"tp": 2, "optimizer": Container, "seed": 0},
    "fsdp with a holder": {"optimizer": Holder},
    "zero": {"wrap": "ddp", "optimizer": "zero"},
    "pipeline with batch norm": {"pp": 4, "wrap": None, "batch_norm": True},
    "pipeline of fsdp with carried gradients": {"pp": 2, "seed": 0, "accumulates": True},
    "pipeline of fsdp with keys alike": {"pp": 2, "keys": "alike"},
    "pipeline of tp": {"pp": 2, "tp": 2, "wrap": None},
    "pipeline of ddp and zero": {"pp": 2, "wrap": "ddp", "optimizer": "zero", "batch_norm": True},
    "interleaved pipeline": {"pp": 2, "stages_a_rank": 2},
    "experts beside ddp": {"wrap": "ddp", "experts": "plain"},
    "sharded experts beside fsdp": {"experts": "sharded"},
}
