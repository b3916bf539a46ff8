"""Limits on what is sent. Each lies well above real use."""

MAX_PIPELINE_BYTES = 1 << 30
MAX_DATASET_BYTES = MAX_PIPELINE_BYTES + (512 << 20)
"""A pipeline with its modules."""
MAX_LANES = 1024
MAX_PROCESSES = 1024
MAX_RANKS = 65536
MAX_NAME = 256
MAX_ELEMENT_BYTES = 16 << 30
MAX_RESTART_POINT_BYTES = 16 << 20
