"""The loop under Ray Train, after its guides to fault tolerance and to asynchronous uploads."""

import itertools
import json
import sys
import tempfile

import ray.train
from ray.train.torch import TorchTrainer

from benchmarks.runners.loop import Loop


def train(config: dict) -> None:
    loop, done = Loop(config), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done = loop.load(f"{folder}/state.pt")
    for step in itertools.count(done + 1):
        metrics = {"loss": loop.step(step)}
        if loop.is_save_due(step):
            checkpoint = None
            if loop.rank == 0:
                folder = tempfile.mkdtemp()  # Ray deletes it after the upload
                loop.save(step, f"{folder}/state.pt")
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            mode = ray.train.CheckpointUploadMode.ASYNC
            ray.train.report(metrics, checkpoint, checkpoint_upload_mode=mode)
        elif config["report"]:
            ray.train.report(metrics)


def main(config: dict) -> None:
    if config["cluster"] == "local":
        ray.init("local", include_dashboard=False)
    else:
        ray.init(config["cluster"])
    TorchTrainer(
        train,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(
            num_workers=config["workers"], resources_per_worker=config["resources"]
        ),
        run_config=ray.train.RunConfig(
            storage_path=config["storage"],
            failure_config=ray.train.FailureConfig(max_failures=-1),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3),
        ),
    ).fit()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
