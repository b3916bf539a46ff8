import pytest

from feedline.pipeline.readers import lines, parquet, quotes, reader, store, tar, tfrecord


@pytest.fixture
def small_pieces(monkeypatch, dense_marks):
    """Returns a function that makes small files take the paths that large ones do."""

    def shrink(piece=200, block=64):
        monkeypatch.setattr(reader, "MIN_PIECE_BYTES", piece)
        monkeypatch.setattr(quotes, "_SCANNED_AT_ONCE", 4 * block + 100)
        monkeypatch.setattr(lines, "_MOST_AT_ONCE", 2 * block + 1)
        monkeypatch.setattr(lines, "_LONG_LINES_BYTES", 2 * block)
        monkeypatch.setattr(parquet, "_BATCH_ROWS", 3)
        for module in lines, tar, tfrecord:
            monkeypatch.setattr(module, "BLOCK_BYTES", block)

    shrink()
    return shrink


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(store, "RETRY_SECONDS", (0, 0, 0))
