"""When ranks disagree or one fails, every rank stops with the cause."""

import pytest

import aotc
from tests.support.decoders import save_tiny
from tests.support.processes import finish, run_ranks, start_ranks


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    save_tiny(root / "model", "llama", num_hidden_layers=1)
    for cache, choices in {"good": dict(tp=2), "other": dict(tp=2, dtype="bf16"), "single": {}}.items():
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


def test_a_rank_that_dies_stops_the_others(given):
    code = """
        import os
        model = aotc.load(f"{given['root']}/model", cache_dir=f"{given['root']}/good")
        try:
            for count, _ in enumerate(model.stream([3], 50, ignore_eos=True)):
                if count == 2 and os.environ["RANK"] == "1":
                    os.kill(os.getpid(), 9)
        except aotc.Error as error:
            result = str(error)
    """
    survivor, victim = start_ranks(2, code, given)
    assert "rank 0 cannot reach the other ranks" in finish(survivor)
    victim.communicate()
    assert victim.returncode == -9
