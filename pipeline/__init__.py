"""Datasets, their ops and the plan that cuts them into lanes. Nothing here uses a network."""
