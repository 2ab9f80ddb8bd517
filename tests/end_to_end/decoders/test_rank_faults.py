"""When ranks disagree or one fails, every rank stops with the cause."""

import pytest

import aotc
from tests.support.decoders import save_tiny
from tests.support.processes import finish, run_ranks, start_ranks


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    save_tiny(root / "model", "llama", num_hidden_layers=2)
    caches = {"good": dict(tp=2), "other": dict(tp=2, dtype="bf16"), "stages": dict(pp=2), "single": {}}
    for cache, choices in caches.items():
        aotc.build(root / "model", cache_dir=root / cache, level=0, target="cpu", **choices)
    return {"root": root}


@pytest.fixture(scope="module")
def failures(given):
    code = """
        import os
        root, second = given["root"], os.environ["RANK"] == "1"
        result = {}
        for name, cache, options in [
            ("one misses", "empty" if second else "good", {}),
            ("different bundles", "other" if second else "good", {}),
            ("world size", "single", {}),
            ("tp", "single", {"tp": 1}),
            ("one lacks weights", "good", {"weights": {}} if second else {}),
        ]:
            try:
                aotc.load(f"{root}/model", cache_dir=f"{root}/{cache}", **options)
            except aotc.Error as error:
                result[name] = f"{type(error).__name__}: {error}"
        model = aotc.load(f"{root}/model", cache_dir=f"{root}/good")
        result["after"] = len(model.generate([3], 2, ignore_eos=True))
    """
    return run_ranks(2, code, given)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("one misses", "the cache is empty"),
        ("different bundles", "the ranks hold different bundles: rank 0 has"),
        ("world size", "ranks (built 1, here 2)"),
        ("tp", "the world size is 2"),
        ("one lacks weights", "has no tensor"),
    ],
)
def test_every_rank_raises_the_cause(case, cause, failures):
    assert all(cause in rank[case] for rank in failures)


def test_a_miss_on_another_rank_is_a_miss_that_names_it(failures):
    assert failures[0]["one misses"].startswith("CacheMiss: rank 1 failed")


def test_the_group_still_loads_after_failures(failures):
    assert [rank["after"] for rank in failures] == [2, 2]


def test_one_process_cannot_load_two_ranks(given):
    with pytest.raises(aotc.CacheMiss, match="torchrun"):
        aotc.load(given["root"] / "model", cache_dir=given["root"] / "good", tp=2)


@pytest.mark.parametrize("cache", ["good", "stages"])
def test_a_rank_that_dies_stops_the_others(cache, given):
    code = """
        import os
        model = aotc.load(f"{given['root']}/model", cache_dir=f"{given['root']}/{given['cache']}")
        try:
            for count, _ in enumerate(model.stream([3], 50, ignore_eos=True)):
                if count == 2 and os.environ["RANK"] == "1":
                    os.kill(os.getpid(), 9)
        except aotc.Error as error:
            result = str(error)
    """
    survivor, victim = start_ranks(2, code, given | {"cache": cache})
    assert "rank 0 cannot reach the other ranks" in finish(survivor)
    victim.communicate()
    assert victim.returncode == -9


def test_a_groups_threads_end_with_its_model_and_before_the_interpreter(given):
    """A thread of gloo's that outlives the interpreter can abort the process, if the machine is busy."""
    code = """
        import gc, os, pathlib

        def workers():
            tasks = pathlib.Path("/proc/self/task").iterdir()
            return [int(task.name) for task in tasks if "gloo_run" in (task / "comm").read_text()]

        def load():
            model = aotc.load(f"{given['root']}/model", cache_dir=f"{given['root']}/good")
            model.generate([3], 2)
            return model

        result = []
        for _ in range(3):
            load()
            gc.collect()
            result.append(len(workers()))
        model = load()
        result.append(len(workers()))
        core = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, core)
        for worker in workers():
            os.sched_setaffinity(worker, core)
            os.setpriority(os.PRIO_PROCESS, worker, 19)
        model.generate([3], 1)
    """
    for *dropped, loaded in run_ranks(2, code, given):
        assert len(set(dropped)) == 1
        assert dropped[0] < loaded
