import time

import feedline as fl
from feedline import status
from feedline.pipeline import timing


def parse(x):
    return x


def resize(x):
    time.sleep(0.004)
    return x


def five_functions(count):
    ds = fl.Dataset.range(count).map(parse).filter(lambda x: True).map(resize)
    return ds.flat_map(lambda x: [x]).map(abs)


def read_until(loader, limit, elements=None):
    deadline = time.monotonic() + 60
    for _ in elements or loader:
        if (stats := loader.stats())["limit"] == limit:
            return stats
        assert time.monotonic() < deadline, stats
    raise AssertionError("the data ran out")


def job_named(address, name):
    return next(job for job in status.fetch(address, 30)["jobs"] if job["name"] == name)


def test_a_pass_in_this_process_names_its_slow_function():
    ds = five_functions(50)
    assert ds.stats()["ops"] == []
    list(ds)
    ops = ds.stats()["ops"]
    assert ds.stats()["slowest_op"] == "map(resize)" and ops[3]["seconds"] >= 0.2
    assert [op["elements"] for op in ops] == [50] * 6
    assert [op["inputs"] for op in ops] == [[], [0], [1], [2], [3], [4]]
    assert ops[2]["name"].startswith("filter(lambda at test_statistics.py:")


def test_the_status_names_the_slow_function_and_asks_for_more_executors(small_address, job):
    options = {"job_name": job, "consumer_index": 0, "num_consumers": 1}
    with five_functions(10**6).distribute(small_address, **options) as loader:
        stats = read_until(loader, "executors")
        shown = job_named(small_address, job)
    for seen in stats, shown:
        assert seen["slowest_op"] == "map(resize)" and seen["wanted_executors"] > 1
        assert seen["elements_per_second"] > 0 and seen["wait_share"] > 0
    assert shown["ops"][2]["name"].startswith("filter(lambda at test_statistics.py:")
    assert shown["consumers"][0]["elements"] == shown["elements"] > 0


def test_it_says_when_lanes_are_the_limit(small_address):
    ds = fl.Dataset.from_generator(lambda: range(10**6)).map(resize)
    with ds.distribute(small_address) as loader:
        stats = read_until(loader, "lanes")
    assert "more workers will not help" in stats["advice"] and stats["wanted_executors"] == 1


def test_work_in_the_trainer_is_not_blamed_on_the_workers(small_address):
    with fl.Dataset.range(10**6).distribute(small_address) as loader:
        stats = read_until(loader, "loader", loader.map(resize))
    slowest = max(stats["trainer_ops"], key=lambda op: op["share"])
    assert (slowest["name"], stats["wanted_executors"]) == ("map(resize)", 1)


def test_a_job_keeps_the_totals_of_a_consumer_that_left(address, job):
    ds = fl.Dataset.range(100).map(lambda x: 1 // (x % 10)).ignore_errors(log_warning=False)
    with ds.distribute(address, job_name=job) as stayer:
        with ds.distribute(address, job_name=job) as leaver:
            assert len(list(leaver)) == 90 and list(stayer) == []
        shown = job_named(address, job)
    assert (shown["elements"], shown["dropped"], len(shown["consumers"])) == (90, 10, 1)
    assert [op["elements"] for op in shown["ops"]] == [100, 100, 90, 90]


def test_names_hold_no_settings_and_many_ops_share_rows(tmp_path):
    (tmp_path / "secret.txt").write_text("a\n")
    inputs = [fl.Dataset.from_text(tmp_path / "secret.txt").map(len) for _ in range(100)]
    mix = fl.Dataset.sample_from_datasets(inputs)
    assert sum(mix) == 100
    assert [(op["name"], op["elements"]) for op in mix.stats()["ops"]] == [
        ("pieces", 100),
        ("from_text", 100),
        ("map(len)", 100),
        ("sample_from_datasets", 100),
    ]
    named = [type(f"F{i}", (), {"__call__": lambda _, x: x})() for i in range(100)]
    mix = fl.Dataset.sample_from_datasets([fl.Dataset.range(1).map(fn) for fn in named])
    assert len(list(mix)) == 100 and len(mix.stats()["ops"]) == timing.MAX_ROWS
