import doctest
import importlib

import pytest


@pytest.mark.parametrize("name", ["torch", "tensors", "jax"])
def test_the_samples_in_docstrings_give_what_they_show(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"feedline.{name}"))
    assert attempted and not failed
