"""The stated limits on size, lowered so that small data passes them."""

import numpy as np
import pytest

import feedline as fl
from feedline import Dataset as D
from feedline.pipeline import state
from feedline.pipeline.chunk import Failure
from feedline.transport import bundle, codec, modules
from feedline.worker import tasks


def test_an_element_that_is_too_large_fails_alone(monkeypatch):
    monkeypatch.setattr(codec, "MAX_ELEMENT_BYTES", 1 << 20)
    envelope, buffers = codec.encode([1, np.zeros(2 << 20, np.uint8), 3])
    first, failure, last = codec.decode(envelope, [each.contiguous() for each in buffers])
    assert (first, type(failure), last) == (1, Failure, 3)
    assert "An element may have" in str(failure.error)


def test_a_pipeline_that_is_too_large_is_refused_before_connecting(monkeypatch):
    monkeypatch.setattr(bundle, "MAX_PIPELINE_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="Leave the data in files"):
        D.from_tensor_slices(np.zeros(2 << 20, np.uint8)).distribute("127.0.0.1:1")


def test_too_much_code_is_refused_at_the_file_that_passes_the_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(modules, "MAX_CODE_BYTES", 1 << 20)
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "weights.bin").write_bytes(bytes(2 << 20))
    with pytest.raises(ValueError, match=r"weights\.bin\. Keep data out of py_modules"):
        D.range(3).distribute("127.0.0.1:1", py_modules=[tmp_path / "project"])


def test_a_restart_point_that_is_too_large_names_the_fix(monkeypatch, dense_marks):
    monkeypatch.setattr(tasks, "MAX_RESTART_POINT_BYTES", 10)
    windows = D.range(1000).group_by_window(lambda i: i % 7, lambda _, window: window, 10)
    with pytest.raises(fl.ServiceError, match="max_buffered"):
        list(windows.distribute("inline"))


def test_a_state_that_is_too_large_is_refused(monkeypatch):
    dataset = D.range(9).filter(bool)
    next(iter(dataset))
    saved = dataset.state_dict()
    monkeypatch.setattr(state, "MAX_STATE_BYTES", len(saved["detail"]) - 1)
    with pytest.raises(fl.StateError, match="over the limit"):
        dataset.load_state_dict(saved)
