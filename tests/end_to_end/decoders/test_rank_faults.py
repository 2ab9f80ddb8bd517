"""When ranks disagree or one fails, every rank stops with the cause."""

import pytest

import aotc
from tests.support.decoders import PROMPTS, greedy, save_tiny
from tests.support.processes import finish, run_ranks, start_ranks


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    eager = save_tiny(root / "model", "llama", num_hidden_layers=2)
    caches = {"good": dict(tp=2), "other": dict(tp=2, dtype="bf16"), "stages": dict(pp=2), "single": {}}
    for cache, options in caches.items():
        aotc.build(root / "model", cache_dir=root / cache, level=0, target="cpu", **options)
    return {"root": root, "prompts": PROMPTS, "tokens": [greedy(eager, prompt, 4) for prompt in PROMPTS]}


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

        from dataclasses import replace
        from aotc.ir.plan import Artifact
        from aotc.layers.attention.layer import Attention
        from aotc.runtime.tasks.decoder.model import Decoder

        # The ranks look compiled, and only the first has the kernels of attention.
        rank, plain = model._rank, Attention.backend
        program = rank.program("backbone")
        pieces = {name: replace(piece, artifacts=(Artifact(name),)) for name, piece in program.pieces.items()}
        rank.program = lambda name: replace(program, pieces=pieces)
        if not second:
            kernels = dict(page_size=64, bind_decode=print, bind_prefill=print)
            Attention.backend = lambda *args: replace(plain(*args), **kernels)
        uneven = Decoder(rank, kv_cache_bytes=2 * 64 * model._backbone.token_bytes)
        backbone = uneven._backbone
        result["agreed"] = [backbone.page_size, backbone.captures_decode, backbone.captures_prefill]
        result["tokens"] = uneven.generate(given["prompts"], 4, ignore_eos=True)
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


def test_ranks_schedule_alike_if_only_one_has_its_kernels(failures, given):
    assert [rank["agreed"] for rank in failures] == [[64, False, False]] * 2
    assert [rank["tokens"] for rank in failures] == [given["tokens"]] * 2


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
