import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from aotc import UsageError
from aotc.cache.query import list_builds
from aotc.platform.target import Target
from aotc.recipes.file import MAX_BYTES, shipped_recipes
from aotc.recipes.options import resolve_recipe, take_shard
from aotc.recipes.recipe import Recipe

CLEAN = "dtype: bfloat16\ntp: 2\nbatch_sizes: [1, 2, 4]\ntarget: sm_90\nlevel: 1\n"
CHOICES = {
    "model": "m",
    "dtype": "bfloat16",
    "tp": 2,
    "batch_sizes": (1, 2, 4),
    "target": "sm_90",
    "level": 1,
}


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        path = tmp_path / "recipe.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list_builds({"model": "m", **flags}, path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("batch_sizes", "batch-sizes"),
        CLEAN.replace("batch_sizes", "Batch Sizes"),
        CLEAN.replace("[1, 2, 4]", '"1, 2, 4"'),
        CLEAN.replace("[1, 2, 4]", "4,2,1,1"),
        CLEAN.replace("[1, 2, 4]", "\n  - 1\n  - '2'\n  - 04"),
        CLEAN.replace("bfloat16", "BF16"),
        CLEAN.replace("bfloat16", "torch.bfloat16"),
        CLEAN.replace("tp: 2", 'TP: "2"'),
        CLEAN.replace("target: sm_90", "targets: [SM90]"),
        CLEAN.replace("level: 1", "level: -O1"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", "\r"),
        f"{CLEAN}attention: None\npp: null\ncuts:\n#  - aten.sort\n",
        f"---\n# café\n{CLEAN}task:\n",
    ],
)
def test_a_recipe_as_people_save_it_reads_as_the_clean_one(read, content):
    assert read(content) == [CHOICES]


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("tp: 2\nbacth_sizes: [1]", 2, "did you mean batch_sizes?"),
        ("tp: 2\r\n\r\ndtype: bfloat61", 3, "did you mean bfloat16?"),
        ("targets:\n  - sm_90\n  - x86-64-v5", 3, "did you mean x86-64-v4?"),
        ("batch_sizes: [1]\ntp: 1\nbatch-sizes: [2]", 3, "already given on line 1"),
        ("builds:\n\t- tp: 2", 2, "tab"),
        ("level: 1\ntp: 0", 2, "from 1 to 1024"),
        ("level: 4", 1, "from 0 to 3"),
        ("tp: 1.5", 1, "whole number"),
        ("tp: yes", 1, "whole number"),
        ("batch_sizes:\n  - 1\n  - -8", 3, "from 1 to 65536"),
        ("batch_sizes: []", 1, "0 sizes"),
        ("tp: 1\ndtype: {a: b}", 2, "plain value"),
        ("tp:2", 1, "with the space"),
        ("builds:\n  - tp: 2\n  - pt: 2", 3, "'pt'"),
        ("builds: 3", 1, "list of builds"),
        ("tp: 1\nbatch_sizes: [1, 2", 2, "not valid YAML"),
        ("tp: 1\n---\ntp: 2", 2, "not valid YAML"),
        ("tp: 1\n\x01", 2, "not valid YAML"),
        (b"tp: 1\n# caf\xe9", 2, "UTF-8"),
        ("tp: !!python/object/apply:os.getpid []", 1, "tp is empty"),
        ("tp: 2\ntarget:\n", 2, "target has no value"),
        ("tp: 2\ntask: embd", 2, "did you mean embed?"),
        ("batch_sizes: 1,024", 1, "thousands separator"),
        ("batch_sizes: [512, 1.000]", 1, "thousands separator"),
        ("tp: 1\r\tlevel: 1", 2, "tab"),
        ("```yaml\ntp: 2\n```", 1, "not valid YAML"),
        ('tp: 1\ntask: "\\UFFFFFFFF"', 2, "too large"),
        ('tp: 1\ntask: "\\U00110000"', 2, "too large"),
        ('model: "\\ud800"', 1, "name a folder"),
        ("tp: " + "[" * 5000, 1, "limit of 8 levels"),
        ("tp: &self [*self]", 1, "limit of 50,000 values"),
    ],
)
def test_a_mistake_is_reported_with_its_line(read, content, line, words):
    with pytest.raises(UsageError) as caught:
        read(content)
    assert f"recipe.yaml, line {line}: " in caught.value.message
    assert words in str(caught.value)


def test_input_past_the_limits_is_refused_within_200_mb_of_memory(tmp_path):
    ranks = list(range(1, 1001))
    recipes = {
        "50,000 values": "a0: &a0 [1]\n"
        + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30)),
        "8 levels": "[" * MAX_BYTES,
        "10,000 builds": f"model: {ranks}\ntp: {ranks}\npp: {ranks}",
        "256 KiB": "",
    }
    paths = [tmp_path / f"{number}.yaml" for number in range(len(recipes))]
    for path, content in zip(paths, recipes.values(), strict=True):
        path.write_text(content)
    os.truncate(paths[-1], 100 << 30)
    script = """if 1:
        import resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (200 << 20, 200 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        from aotc import UsageError
        from aotc.cache.query import list_builds
        for path in sys.argv[1:]:
            try:
                list_builds({}, path)
            except UsageError as error:
                print(error.message.partition("limit of ")[2])
    """
    root = Path(__file__).parents[2]
    limits = subprocess.check_output([sys.executable, "-c", script, *paths], cwd=root, text=True)
    assert limits.splitlines() == list(recipes)


def test_lists_multiply_and_builds_inherit_from_the_top(read):
    builds = read("models: [a, b]\nlevel: 1\nbuilds:\n- tp: [1, 2]\n- {model: c, level: 0}", model=None)
    expected = [("a", 1, 1), ("a", 2, 1), ("b", 1, 1), ("b", 2, 1), ("c", None, 0)]
    assert [(build["model"], build.get("tp"), build["level"]) for build in builds] == expected


def test_null_in_a_build_takes_back_what_it_would_inherit(read):
    builds = read("quantize: int8\ntp: 2\nbuilds:\n- {quantize: null}\n- {tp: ~}")
    assert builds == [{"model": "m", "tp": 2}, {"model": "m", "quantize": "int8"}]


def test_a_build_can_merge_another(read):
    builds = read("- &base {tp: 2, level: 1}\n- {<<: *base, level: 0}")
    assert builds == [{"model": "m", "tp": 2, "level": 1}, {"model": "m", "tp": 2, "level": 0}]


def test_a_flag_overrides_the_recipe_and_builds_that_become_equal_are_one(read):
    builds = read("quantize: int8\nbuilds:\n- tp: 1\n- tp: 2", tp="4", quantize="none")
    assert builds == [{"model": "m", "tp": 4, "quantize": None}]


def test_a_models_folder_is_found_beside_the_recipe(read, tmp_path):
    (tmp_path / "my model, v2").mkdir()
    assert read("model: my model, v2", model=None) == [{"model": str(tmp_path / "my model, v2")}]


@pytest.mark.parametrize("count", [1, 2, 3, 7, 9])
def test_shards_divide_the_builds_evenly(count):
    builds = [{"tp": tp} for tp in range(7)]
    shares = [take_shard(builds, f"{index}/{count}") for index in range(1, count + 1)]
    assert [build for share in shares for build in share] == builds
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "1/0", "a/b"])
def test_a_shard_out_of_range_is_refused(shard):
    with pytest.raises(UsageError, match="from 1 to N"):
        take_shard([{}], shard)


def test_defaults_follow_the_target():
    config = {"torch_dtype": "bfloat16"}
    assert resolve_recipe({}, Target("x86-64-v3"), config) == Recipe("float32", batch_sizes=(1,), level=2)
    assert resolve_recipe({}, Target("sm_90"), config) == Recipe(
        "bfloat16", batch_sizes=(1, 2, 4, 8), level=2
    )


def test_a_quantized_config_with_no_dtype_is_built_in_bfloat16_for_a_gpu():
    configs = [{}, {"quantization_config": {"quant_method": "mxfp4"}}]
    assert [resolve_recipe({}, Target("sm_90"), each).dtype for each in configs] == ["float32", "bfloat16"]


def test_shipped_recipes_are_found_by_name():
    targets = {name: list_builds({"model": "m"}, name.upper())[0]["target"] for name in shipped_recipes()}
    assert targets == {"cpu": "cpu", "gpu-latency": "cuda", "gpu-throughput": "cuda"}
    with pytest.raises(UsageError, match="did you mean gpu-latency"):
        list_builds({"model": "m"}, "gpu-latancy")


def test_the_manuals_recipe_lists_four_builds(read):
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    assert len(read(re.search(r"```yaml\n(.*?)```", page, re.S)[1], model=None)) == 4
