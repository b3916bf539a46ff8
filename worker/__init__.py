"""A supervisor and its executors: a cache that can compute any part of a job again."""
