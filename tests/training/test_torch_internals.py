"""What relight needs of the private parts of torch, torchdata and `datasets`.

A failure here names what an upgrade has changed.
"""

import io
import zipfile
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from relight.training import torch_internals


@pytest.fixture
def optimizer():
    return torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)


@pytest.fixture
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_compiled_module_holds_the_original_under_a_known_name():
    module = torch.nn.Linear(1, 1)
    compiled = torch.compile(module, backend="eager")
    assert dict(compiled.named_children()) == {torch_internals.COMPILED: module}


def test_the_collectives_that_were_begun_are_counted_for_each_group(group_of_one):
    other = dist.new_group()
    before = torch_internals.collectives_begun()
    dist.all_reduce(torch.ones(1), group=other)
    after = torch_internals.collectives_begun()
    assert [after[group] - before[group] for group in before if "cpu" in group] == [0, 1]


def test_an_action_can_wait_for_cuda_to_start():
    called = []
    torch_internals.when_cuda_starts(lambda: called.append(True))
    assert bool(called) == torch.cuda.is_initialized()


def test_a_module_whose_constructor_has_not_run_is_recognized():
    assert torch_internals.is_constructed(torch.nn.Identity())
    assert not torch_internals.is_constructed(object.__new__(torch.nn.Identity))


def test_an_optimizer_has_step_hooks_once_its_constructor_has_run(optimizer):
    assert torch_internals.has_step_hooks(optimizer)
    assert not torch_internals.has_step_hooks(object.__new__(torch.optim.SGD))


def test_composite_schedulers_give_their_inner_ones(optimizer):
    inner = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
    chained = lr_scheduler.ChainedScheduler(inner)
    sequential = lr_scheduler.SequentialLR(optimizer, inner, [1])
    assert list(torch_internals.inner_schedulers(chained)) == inner
    assert list(torch_internals.inner_schedulers(sequential)) == inner
    assert not torch_internals.inner_schedulers(inner[0])


def test_a_scaler_shows_whether_it_was_used():
    scaler = torch.amp.GradScaler("cpu")
    assert not torch_internals.has_scaled(scaler)
    scaler.scale(torch.ones(()))
    assert torch_internals.has_scaled(scaler)


def test_ddp_rebuilds_its_buckets_without_a_forward_pass(group_of_one):
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))

    torch_internals.rebuild_buckets(ddp, sum(each.sum() for each in ddp.parameters()).backward)

    ddp(torch.ones(1)).backward()
    assert not ddp.reducer._rebuild_buckets()  # true if the first real pass had set the layout


def test_a_sharded_tensor_gives_the_place_of_its_local_piece(group_of_one):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    tensor = distribute_tensor(torch.ones(4, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
    chunk = torch_internals.local_chunk(tensor)
    assert (chunk.offsets, chunk.sizes) == ((0, 0), (4, 3))


def test_fast_saving_leaves_out_the_crc():
    def crc():
        torch.save(torch.ones(9), stream := io.BytesIO())
        return zipfile.ZipFile(stream).getinfo("archive/data/0").CRC

    usual = crc()
    with torch_internals.fast_saving():
        assert crc() != usual
    assert crc() == usual


def test_a_loaders_iterator_shows_what_it_reads_and_how_far_it_is():
    loader = DataLoader(range(8), batch_size=2)
    next(iterator := iter(loader))
    assert isinstance(iterator, torch_internals.loader_iterator_class())
    assert torch_internals.loader_pass(iterator) == (loader.dataset, loader.sampler, 0, 1)
    assert torch_internals.batches_yielded(iterator) == 1


def test_a_loader_with_persistent_workers_keeps_its_iterator():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert torch_internals.current_iterator(loader) is None
    assert iter(loader) is torch_internals.current_iterator(loader)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
class TestStreams:
    @pytest.fixture
    def loader(self):
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(range(8), batch_size=None)

    @pytest.fixture
    def dataset(self):
        from datasets import Dataset

        return Dataset.from_dict({"row": range(8)}).to_iterable_dataset()

    def test_only_the_next_iterator_is_built_within_the_context(self, loader):
        entered = []

        @contextmanager
        def context():
            entered.append(True)
            yield

        torch_internals.around_next_iter(loader, context)
        assert list(loader) == list(loader) == list(range(8))
        assert len(entered) == 1

    def test_an_iterator_that_loading_has_detached_can_be_reattached(self, loader):
        next(iterator := iter(loader))
        assert torch_internals.current_iterator(loader) is iterator
        loader.load_state_dict(loader.state_dict())
        torch_internals.around_next_iter(loader, pytest.fail)
        assert torch_internals.current_iterator(loader) is None

        torch_internals.reattach_iterator(loader, iterator)

        next(iterator)
        loader.load_state_dict(loader.state_dict())
        assert next(iter(loader)) == 2

    def test_a_shuffle_buffer_is_found_deep_in_a_pipeline(self, dataset):
        from datasets import interleave_datasets

        mixed = interleave_datasets([dataset, dataset.shuffle(buffer_size=5)]).map(dict)
        assert max(torch_internals.shuffle_buffers(dataset)) == 1
        assert max(torch_internals.shuffle_buffers(mixed)) == 5

    def test_a_loaded_state_serves_until_it_is_forgotten(self, dataset):
        next(iter(dataset))
        dataset.load_state_dict(state := dataset.state_dict())
        assert torch_internals.loaded_state(dataset) is state
        assert next(iter(dataset)) == {"row": 1}
        torch_internals.forget_loaded_state(dataset)
        assert next(iter(dataset)) == {"row": 0}

    def test_the_reported_state_can_be_set(self, dataset):
        torch_internals.set_reported_state(dataset, {"epoch": 7})
        assert dataset.state_dict() == {"epoch": 7}


def test_a_flag_ends_at_a_write_through_any_alias_and_is_refused_beside_a_numpy_view():
    tensor = torch.ones(8)
    assert torch_internals.flag_writes(tensor)
    torch_internals.alias(tensor, {}).numpy(), tensor.sum()
    assert torch_internals.is_unwritten(tensor)
    view = tensor.numpy()
    assert not torch_internals.is_unwritten(tensor) and not torch_internals.flag_writes(tensor)
    del view
    assert torch_internals.flag_writes(tensor)


def test_load_hooks_are_found_unless_they_are_torchs_own():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    for holder in (module, torch.optim.SGD(module.parameters())):
        assert not torch_internals.has_load_hooks(holder)
        holder.register_load_state_dict_pre_hook(lambda *_: None)
        assert torch_internals.has_load_hooks(holder)
