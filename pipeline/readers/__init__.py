"""Readers of record files."""
