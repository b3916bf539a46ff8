import pytest

from feedline.dispatcher.outlook import outlook
from feedline.protos.usage_pb2 import Usage


def trainer(load, waiting=0.0, starved=None):
    starved = waiting if starved is None else starved
    return Usage(loads=[load / 2] * 2, wait_share=waiting, starved_share=starved)


@pytest.mark.parametrize(
    ("usages", "lanes", "executors", "others", "limit", "wanted"),
    [
        ([trainer(2, 0.75)], None, 2, 0, "executors", 9),
        ([trainer(1, 0.75), trainer(1, 0.1)], None, 2, 0, "executors", 9),
        ([trainer(2.5)], None, 10, 0, "trainer", 3),
        ([trainer(0)], None, 10, 0, "trainer", 1),
        ([trainer(2, 0.75)], 64, 2, 0, "executors", 10),  # Nine would have up to 8 lanes each.
        ([trainer(2, 0.75)], 4, 2, 0, "executors", 4),
        ([trainer(4, 0.5)], 4, 16, 0, "lanes", 4),
        ([trainer(1, 0.5)], None, 10, 0, "transport", 2),
        ([trainer(1, 0.5)], None, 10, 9, "executors", 3),
        ([trainer(0.1, 0.9, starved=0)], None, 10, 0, "loader", 1),
        ([trainer(2, 1.0)], None, 2, 0, "executors", 100_000),
        ([Usage(wait_share=1)], None, 0, 0, "executors", 1),
        ([Usage(wait_share=1)], None, 4, 0, "", 0),
        ([], None, 4, 0, "", 0),
    ],
)
def test_the_limit_and_the_executors_that_would_lift_it(
    usages, lanes, executors, others, limit, wanted
):
    found = outlook(usages, lanes, executors, others)
    assert (found.limit, found.wanted_executors) == (limit, wanted)
    assert found.advice.endswith(".")
