"""What users stored with a release opens in every later one. Never regenerate these samples."""

import json
import pickle
import sqlite3
from pathlib import Path

import pytest
from harness import outcomes

from feedline import Dataset as D
from feedline.dispatcher.journal import Journal
from feedline.dispatcher.state import State
from feedline.protos import dispatcher_pb2 as pb
from feedline.protos.executor_pb2 import Bundle

HERE = Path(__file__).parent


def indexed():
    mix = D.sample_from_datasets(
        [D.range(10**5).shuffle(), D.range(-30, 0).shuffle(7).repeat()], [3, 1]
    )
    return (
        mix.random_map(lambda x, rng: [x, rng.bit_generator.random_raw() % 100])
        .take(60)
        .with_seed(5)
    )


def stream():
    files = D.range(1, 9).shuffle().interleave(lambda n: (x for x in range(10 * n, 11 * n)), 2)
    kept = (
        files.map(lambda x: x // (x % 9 != 0)).ignore_errors(log_warning=False).shuffle(3).repeat(2)
    )
    mix = D.sample_from_datasets([kept, D.range(9).filter(bool).concatenate(D.range(3))])
    windows = mix.group_by_window(lambda x: x % 3, lambda _, w: w.batch(2), 4)
    return windows.pack(3).map(lambda row: row["tokens"]).batch(2)


BUILDS = {
    "indexed": indexed,
    "stream": stream,
    "lanes": lambda: stream().distribute("inline", lanes=3, block_length=2),
    "copies": lambda: indexed().distribute("inline", processing_mode="off", lanes=2),
    "after distribute": lambda: D.range(99).filter(bool).distribute("inline").shuffle(4).batch(5),
}


@pytest.mark.parametrize("name", BUILDS)
def test_version_1_states_resume_in_their_order(name):
    for sample in json.loads((HERE / "states-1.json").read_text())[name]:
        dataset = BUILDS[name]()
        dataset.load_state_dict(sample["state"])
        assert [outcomes(dataset, 20), outcomes(dataset, 5)] == sample["passes"]


def test_a_version_1_journal_opens_whole(tmp_path):
    database = sqlite3.connect(tmp_path / "journal.sqlite")
    database.executescript((HERE / "journal-1.sql").read_text())
    database.close()
    journal = Journal(tmp_path)
    state = State(journal.records())
    assert state.claim(pb.ClaimRequest(consumer="x", sequence=1)) == [[0, 5]]
    assert state.claim(pb.ClaimRequest(consumer="x", sequence=2, count=4)) == [[5, 8], [8, 9]]
    op = pickle.loads(Bundle.FromString(journal.part("d", 0)).pickle)
    assert outcomes(D(op)) == [["1", "2"], ["3"]]
