"""Bounds that the training calls share with the records, and must know without pydantic."""

MAX_STEP = 2**63 - 1
