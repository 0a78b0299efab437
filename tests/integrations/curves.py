"""Reads back what the trackers hold, as their own viewers would."""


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
