"""The loop under torchrun, after PyTorch's recipe for fully asynchronous checkpoints."""

import itertools
import json
import sys

import fsspec
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from benchmarks.runners.loop import Loop


def state_of(loop: Loop) -> dict:
    model, optimizer = get_state_dict(loop.model, loop.optimizer)
    return {"model": model, "optimizer": optimizer, "ballast": loop.ballast.state_dict()}


def whole_checkpoints(storage: str) -> list[str]:
    files, _ = fsspec.url_to_fs(storage, use_listings_cache=False)
    steps = sorted(marker.split("/")[-2] for marker in files.glob(f"{storage}/*/.metadata"))
    return [f"{storage}/{step}" for step in steps]


def writer(url: str) -> dcp.StorageWriter:
    # On an object store, torch's `sync_files` falls back to a sync of all of the machine's disks.
    return FsspecWriter(url, sync_files=False) if "://" in url else dcp.FileSystemWriter(url)


def train(config: dict) -> None:
    dist.init_process_group("gloo")
    saving_group = dist.new_group()  # a save's collectives must not mix with training's
    loop, storage, done = Loop(config), config["storage"], 0
    for newest in whole_checkpoints(storage)[-1:]:
        dcp.load(state := state_of(loop), checkpoint_id=newest)
        set_state_dict(
            loop.model,
            loop.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        done = int(newest.rpartition("/")[2])

    # One stager for all saves keeps its buffers warm. These two options need a GPU.
    on_gpu = next(loop.model.parameters()).is_cuda
    stager = DefaultStager(StagingOptions(use_pinned_memory=on_gpu, use_non_blocking_copy=on_gpu))
    saving = None

    def wait_for_copy() -> None:
        if saving:
            saving.staging_completion.result()

    def keep_three(_: object) -> None:
        for old in whole_checkpoints(storage)[:-3]:
            fsspec.url_to_fs(old)[0].rm(old, recursive=True)

    for step in itertools.count(done + 1):
        loss = loop.step(step, before_update=wait_for_copy)
        if config["report"]:
            print(step, loss, flush=True)
        if loop.is_save_due(step):
            if saving:
                saving.upload_completion.result()
            saving = dcp.async_save(
                state_of(loop),
                storage_writer=writer(f"{storage}/{step:09}"),
                process_group=saving_group,
                async_stager=stager,
            )
            if loop.rank == 0:
                saving.upload_completion.add_done_callback(keep_three)


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
