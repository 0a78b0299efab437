"""Example jobs to run and to copy. Each YAML file is a job that names its Python file.

`digits` uses `State` with DDP, and `sklearn_digits` uses it without torch. `growing` retrains on
new data. The others show code written for Lightning, Transformers, Ray Train, Tune and torchrun.
"""
