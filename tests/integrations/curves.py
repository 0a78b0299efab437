"""Reads back what the trackers hold, as their own viewers would."""

import json
import struct


def in_tensorboard(folder, tag):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    return [(point.step, point.tensor_proto.float_val[0]) for point in events.Tensors(tag)]


def in_mlflow(uri, experiment, key):
    """The one run of the experiment, and its curve."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    history = client.get_metric_history(run.info.run_id, key)
    return run, sorted((point.step, point.value) for point in history)


def in_wandb(folder):
    """What `wandb sync` would send: the records that begin a run, and the rows of its history."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data = file.read_bytes()[7:]  # LevelDB's log format. These files fit in one of its blocks
        while data:
            (length,) = struct.unpack_from("<H", data, 4)
            records.append(Record.FromString(data[7 : 7 + length]))
            data = data[7 + length :]
    rows = [
        {
            item.key or "/".join(item.nested_key): json.loads(item.value_json)
            for item in r.history.item
        }
        for r in records
        if r.HasField("history")
    ]
    return [record.run for record in records if record.HasField("run")], rows
