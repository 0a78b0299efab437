import os

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

NEED_THE_FRAMEWORKS = ("test_lightning_", "test_transformers", "test_trl")


def pytest_ignore_collect(collection_path, config):
    """These modules hold only slow tests, and import what `make test` does not install."""
    is_quick_run = config.option.markexpr == "not slow"
    return True if is_quick_run and collection_path.name.startswith(NEED_THE_FRAMEWORKS) else None
