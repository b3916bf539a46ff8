"""The user's code on workers. Scripts run as processes of their own, as users run them."""

import json
import os
import pickle
import random
import subprocess
import sys
import textwrap
import threading
import traceback

import numpy as np
import pytest
from harness import outcomes, tree, wait_until
from probes import Tally, in_step_order, stream

import feedline as fl
from feedline import Dataset as D
from feedline import status
from feedline.transport import bundle


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def start(folder, *arguments):
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "random"}
    command = [sys.executable, "-W", "ignore:This process", "train.py", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)


def output(script):
    out, errors = script.communicate(timeout=100)
    assert (script.returncode, errors) == (0, "")
    return json.loads(out)


PROJECT = {
    "train.py": """
        import dataclasses, json, sys
        import feedline as fl
        from project import steps

        @dataclasses.dataclass
        class Sample:
            value: int

        def load(i):
            import worker  # Not Feedline's.
            from spaced.inner import BONUS
            return Sample(steps.scale(i) + worker.OFFSET + BONUS)

        if __name__ != "__main__":
            raise SystemExit("the script was run again")
        loader = fl.Dataset.range(3).map(load).distribute(sys.argv[1] or None, job_name="same")
        samples = list(loader)
        assert all(type(sample) is Sample for sample in samples)
        print(json.dumps([sample.value for sample in samples]))
    """,
    "project/__init__.py": "",
    "project/steps.py": """
        from pathlib import Path

        def scale(i):
            from .factor import FACTOR
            return i * FACTOR * int(Path(__file__).with_name("one.txt").read_text())
    """,
    "project/factor.py": "FACTOR = 2",
    "project/one.txt": "1",
    "spaced/inner.py": "BONUS = 1000",
    "worker.py": "OFFSET = 100",
}


def test_a_script_run_twice_gets_its_data_twice_with_its_edited_modules(address, tmp_path):
    write(tmp_path, PROJECT)
    assert output(start(tmp_path, address)) == [1100, 1102, 1104]
    write(tmp_path, {"project/factor.py": "FACTOR = 3", "worker.py": "OFFSET = 200"})
    assert output(start(tmp_path, address)) == [1200, 1203, 1206]


def test_with_no_address_a_private_cluster_comes_and_goes(tmp_path):
    write(tmp_path, PROJECT)
    assert output(start(tmp_path, "")) == [1100, 1102, 1104]  # Its pipes close with the last child.


def test_two_versions_of_a_module_run_side_by_side(small_address, tmp_path):
    def version(i):
        return __import__("versioned").read()

    loaders = []
    for name in "ab":
        source = """
            import pathlib
            def read():
                from . import inner
                return inner.NAME + pathlib.Path(__file__).with_name("data").read_text()
        """
        files = {"__init__.py": source, "inner.py": f"NAME = {name!r}", "data": name.upper()}
        write(tmp_path / name / "versioned", files)
        modules = [tmp_path / name / "versioned"]
        loaders.append(D.range(50).map(version).distribute(small_address, py_modules=modules))
        (tmp_path / name).rename(tmp_path / f"{name}-gone")
    assert in_step_order(loaders) == ["aA", "bB"] * 50


def test_eight_processes_of_one_script_share_a_job_and_a_changed_value_is_refused(
    address, job, tmp_path
):
    script = """
        import dataclasses, enum, json, sys
        import feedline as fl
        import numpy as np

        class Kind(enum.Enum):
            CAT = 1

        @dataclasses.dataclass
        class Row:
            index: int
            size: int
            tags: set = dataclasses.field(default_factory=set)

        WORDS = {"alpha", "beta", "gamma", "delta"}
        model = fl.per_process(lambda: np.ones(3))

        def crop(size):
            return lambda i: Kind.CAT and model().all() and Row(i, size, WORDS & {"beta", "x"})

        address, job, rank, size = sys.argv[1:]
        dataset = fl.Dataset.range(80).shuffle().map(crop(int(size))).filter(bool)
        loader = dataset.distribute(
            address, job_name=job, consumer_index=int(rank), num_consumers=8, last_step="drop"
        )
        try:
            rows = list(loader)
            assert all(type(row) is Row for row in rows)
            print(json.dumps([row.index for row in rows]), flush=True)
        except fl.ServiceError as error:
            print(json.dumps(str(error)), flush=True)
        sys.stdin.read()
    """
    write(tmp_path, {"train.py": script})
    scripts = [start(tmp_path, address, job, rank, 224) for rank in range(8)]
    found = [json.loads(each.stdout.readline()) for each in scripts]
    refusal = output(start(tmp_path, address, job, 0, 256))
    for each in scripts:
        assert each.communicate(timeout=60) == ("", "")
    assert [x for step in zip(*found) for x in step] == list(
        stream(D.range(80).shuffle()).distribute("inline")
    )
    assert "another pipeline" in refusal and "captured value" in refusal


def test_a_function_from_a_notebook_cell(address):
    cell = {"__name__": "__main__", "np": np}
    exec(
        "base = 5\ndef helper(i): return i + base\ndef load(i): return int(np.square(helper(i)))",
        cell,
    )
    with D.range(3).map(cell["load"]).distribute(address) as loader:
        assert list(loader) == [25, 36, 49]


def test_per_process_builds_once_in_each_executor(address, tmp_path):
    tally = Tally(tmp_path)
    model = fl.per_process(lambda: (tally(0), threading.Lock(), random.random())[::2])
    with (
        D.range(3000).map(lambda _: model()).distribute(address) as one,
        D.range(9).map(lambda _: model()).distribute(address) as other,
    ):
        assert len({*one, *other}) == 1
    assert len(tally.calls()) == len(tally.pids())


def noisy_row(row):
    row["value"] += 1
    return row["value"], random.random() if row["value"] % 50 == 0 else None


def noisy_items(_):
    for _ in range(20):
        yield float(np.random.rand())


@pytest.mark.parametrize(
    "dataset",
    [
        D.range(200).map(lambda _: (random.random(), float(np.random.rand()))),
        D.range(600).map(lambda i: {"value": i}).filter(bool).map(noisy_row),
        D.range(10).flat_map(noisy_items),
    ],
    ids=["always", "rarely, and changing its input", "in a generator"],
)
def test_global_generators_differ_between_elements_and_epochs_and_repeat(
    address, small_address, dataset
):
    random.seed(1)
    np.random.seed(1)
    runs = []
    for cluster in (address, small_address, "inline"):
        with dataset.distribute(cluster, lanes=3) as loader:
            runs.append([list(loader), list(loader)])
    assert runs[0] == runs[1] == runs[2]
    assert len(set(runs[0][0])) == len(runs[0][0]) and set(runs[0][0]) != set(runs[0][1])
    assert set(dataset.with_seed(1).distribute("inline", lanes=3)) != set(runs[0][0])
    assert (random.random(), np.random.rand()) == (
        random.Random(1).random(),
        np.random.RandomState(1).rand(),
    )


def test_the_global_generators_draw_independently():
    pairs = D.range(20).map(lambda _: (random.random(), np.random.random())).distribute("inline")
    assert all(ours != numpys for ours, numpys in pairs)


def test_torchs_generator_and_tensors(small_address):
    torch = pytest.importorskip("torch")
    dataset = D.range(40).map(lambda _: torch.rand(3))
    with dataset.distribute(small_address) as loader:
        found = torch.stack(list(loader))
    assert torch.equal(found, torch.stack(list(dataset.distribute("inline"))))
    assert len(found.unique()) == 120


def test_executors_see_no_gpu_and_a_fixed_hash_seed(address):
    with (
        D.range(200)
        .map(lambda _: (os.environ["CUDA_VISIBLE_DEVICES"], hash("a")))
        .distribute(address) as loader
    ):
        ((devices, _),) = set(loader)
    assert devices == ""


def test_an_exception_arrives_as_its_own_type_with_the_workers_traceback(address):
    class BadRecordError(Exception):
        def __init__(self, index, *, why):
            super().__init__(f"record {index} is {why}")
            self.index, self.lock = index, threading.Lock()

    def inspect_record(i):
        if i == 1:
            raise BadRecordError(i, why="torn")
        return threading.Lock() if i == 2 else i

    with D.range(4).map(inspect_record).distribute(address) as loader:
        iterator = iter(loader)
        assert next(iterator) == 0
        with pytest.raises(BadRecordError) as caught:
            next(iterator)
        with pytest.raises(TypeError, match="cannot pickle"):
            next(iterator)
        assert list(iterator) == [3]
    assert (str(caught.value), caught.value.index) == ("record 1 is torn", 1)
    shown = "".join(traceback.format_exception(caught.value))
    assert (
        "in inspect_record" in shown
        and "Raised in map(inspect_record), on record 1 of range." in shown
    )


def test_an_unpicklable_capture_names_the_op_and_the_variable():
    settings = {"guard": threading.Lock()}

    def load(i):
        return settings and i

    with pytest.raises(
        pickle.PicklingError, match=r"map\(load\) uses `settings\['guard'\]`, a lock.*per_process"
    ):
        D.range(3).map(load).distribute("127.0.0.1:1")


def test_a_missing_package_names_the_worker(address, tmp_path, monkeypatch):
    write(tmp_path, {"site-packages/only_here.py": "def load(i): return i"})
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    import only_here

    expected = r"Worker .*127\.0\.0\.1:\d+\) has no module 'only_here'\. Install"
    with pytest.raises(fl.ServiceError, match=expected):
        list(D.range(3).map(only_here.load).distribute(address))
    with pytest.raises(ModuleNotFoundError, match=expected):
        list(D.range(3).map(lambda _: __import__("only_here")).ignore_errors().distribute(address))


def test_another_python_version_names_the_worker_and_both_versions(address, monkeypatch):
    ours = bundle.PYTHON
    monkeypatch.setattr(bundle, "PYTHON", "3.99")
    with pytest.raises(
        fl.ServiceError, match=rf"Worker .* runs Python {ours}, .* with Python 3\.99"
    ):
        list(D.range(3).distribute(address))


def test_a_loader_is_refused_in_a_forked_child_and_the_parent_goes_on(address, tmp_path):
    script = """
        import json, os, sys
        import feedline as fl

        loader = fl.Dataset.range(3).distribute(sys.argv[1])
        codes = set()
        for _ in range(15):
            assert list(loader) == [0, 1, 2]
            if os.fork() == 0:
                try:
                    list(loader)
                except fl.ServiceError as error:
                    sys.exit(7 if "fork" in str(error) else 1)
            codes.add(os.waitstatus_to_exitcode(os.wait()[1]))
        print(json.dumps(list(codes)))
    """
    write(tmp_path, {"train.py": script})
    assert output(start(tmp_path, address)) == [7]


def test_a_killed_consumers_claims_return_to_the_queue(address, job, tmp_path):
    script = """
        import json, sys
        import feedline as fl

        iterator = iter(fl.Dataset.range(500).distribute(sys.argv[1], job_name=sys.argv[2]))
        print(json.dumps([next(iterator) for _ in range(20)]), flush=True)
        sys.stdin.read()
    """
    write(tmp_path, {"train.py": script})
    with D.range(500).distribute(address, job_name=job) as loader:
        iterator = iter(loader)
        seen = outcomes(iterator, 1)
        victim = start(tmp_path, address, job)
        theirs = json.loads(victim.stdout.readline())
        tree(victim.pid)[0].kill()
        victim.communicate()
        wait_until(
            lambda: any(
                j["name"] == job and j["handed_back"] for j in status.fetch(address, 30)["jobs"]
            )
        )
        seen += iterator
    assert set(seen + theirs) == set(range(500))
    assert len(seen) == len(set(seen)) and len(set(seen) & set(theirs)) < 20
