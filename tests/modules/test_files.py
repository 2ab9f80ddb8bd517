"""Modules named as `file.py:func`: their sources, custom ops and recipes."""

import json

import pytest
import torch
from safetensors.torch import save_file

import aotc
from aotc.ir.plan import Op
from tests.support import plans
from tests.support.processes import aotc_command, run_without_compiler
from tests.support.zoo import rand

NET = """
import torch
from shaping import bend

@torch.library.custom_op("example::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return (x * 3)[: 1 if len(x) == 13 else None].t().contiguous().t()

triple.register_fake(torch.empty_like)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 6)

    def forward(self, x):
        return bend(triple(self.layer(x).cos()))

def make():
    return Net(), (torch.randn(4, 6),)
"""
ATTACH = """
    import net
    try:
        module, x = aotc.attach(net.Net().eval(), cache_dir=given["cache"]), torch.randn(given["rows"], 6)
        result = torch.allclose(module(x), net.Net.forward(module, x), atol=1e-5)
    except aotc.Error as error:
        result = f"{type(error).__name__}: {error}"
"""
CUSTOM_OP_IMPORTS = ("torch._dynamo", "torch._inductor", "triton")


def write_sources(folder, helper="def bend(x):\n    return x.sin()\n"):
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(NET)
    (folder / "shaping.py").write_text(helper)
    return folder


def build(source, cache, **options):
    done = aotc_command("build", "--model", source, "-O0", "--cache-dir", cache, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    return root / "cache", build(f"{write_sources(root / 'my models')}/net.py:make", root / "cache")


def attach(cache, folder, rows=5):
    return run_without_compiler(ATTACH, {"cache": cache, "rows": rows}, CUSTOM_OP_IMPORTS, path=[folder])


def test_a_copy_of_the_source_elsewhere_hits_and_a_custom_op_is_a_cut(built, tmp_path):
    assert built[1]["builds"][0]["pieces"] == 2
    assert attach(built[0], write_sources(tmp_path)) is True


def test_the_key_is_the_same_from_another_folder_home_and_hash_seed(built, tmp_path):
    env = {"HOME": str(tmp_path), "PYTHONHASHSEED": "7", "TORCHINDUCTOR_MAX_AUTOTUNE": "1"}
    again = build("net:make", tmp_path / "cache", cwd=write_sources(tmp_path / "other"), env=env)
    assert again["keys"] == built[1]["keys"]


@pytest.mark.parametrize(
    ("helper", "named"),
    [
        ("def bend(x):\n    return x.tan()\n", "bend"),
        ("def bend(x):\n    return x.sin()  #\n", "source of shaping"),
    ],
)
def test_an_edit_to_a_helper_in_another_file_is_a_miss_that_names_it(helper, named, built, tmp_path):
    error = attach(built[0], write_sources(tmp_path, helper))
    assert error.startswith("CacheMiss") and named in error


def test_an_edit_to_the_models_own_source_is_a_miss_that_names_it(built, tmp_path):
    (write_sources(tmp_path) / "net.py").write_text(NET.replace(".cos()", ".tan()"))
    error = attach(built[0], tmp_path)
    assert error.startswith("CacheMiss") and "forward" in error


def test_a_custom_op_that_belies_its_fake_is_an_error(built, tmp_path):
    assert "example.triple.default returned float32[1, 6]" in attach(built[0], write_sources(tmp_path), 13)


def test_a_load_without_the_source_names_the_custom_op_then_runs_once_it_exists(built, tmp_path):
    layer = torch.nn.Linear(6, 6)
    save_file({f"layer.{k}": v for k, v in layer.state_dict().items()}, tmp_path / "model.safetensors")
    code = """
        load = lambda: aotc.load("gone/net.py:make", cache_dir=given["cache"], weights=given["weights"])
        try:
            load()
        except aotc.Error as error:
            library = torch.library.Library("example", "DEF")
            library.define("triple(Tensor x) -> Tensor")
            library.impl("triple", lambda x: x * 3, "CPU")
            result = [str(error), load()(torch.ones(2, 6)).tolist()]
    """
    error, values = run_without_compiler(code, {"cache": built[0], "weights": tmp_path})
    assert "example::triple is not registered" in error
    torch.testing.assert_close(torch.tensor(values), (layer(torch.ones(2, 6)).cos() * 3).sin())


class Attends(torch.nn.Module):
    def forward(self, x):
        x = x.sin()[None]
        return torch.nn.functional.scaled_dot_product_attention(x, x, x).relu().cos()


@pytest.mark.parametrize(
    ("options", "reasons"),
    [
        ({}, ["attention"]),
        ({"cuts": ["aten::relu"]}, ["attention", "named in the recipe"]),
        ({"no_cuts": ["scaled_dot_product_attention"]}, []),
    ],
)
def test_a_recipe_adds_and_removes_cuts(options, reasons, tmp_path):
    outcome = plans.build(Attends().eval(), (rand(4, 6),), tmp_path, **options)
    steps = plans.program(tmp_path, outcome).variants[0].steps
    assert [step.cut.text for step in steps if isinstance(step, Op)] == reasons


def test_pieces_that_differ_only_in_a_constant_are_two(tmp_path):
    class Steps(torch.nn.Module):
        def forward(self, x):
            for constant in (1, 2, 1.0, 2):
                x = (x + constant).relu()
            return x

    outcome = plans.build(Steps().eval(), (rand(4, 6),), tmp_path, cuts=["relu"], dynamic={"x": []})
    assert (outcome.pieces, outcome.distinct) == (4, 3)


class Turns(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return (x * self.factor).imag


@pytest.mark.parametrize(
    "factor", [torch.full((6,), 1 + 2j).conj(), torch.full((6,), 2j, dtype=torch.complex128)]
)
def test_a_complex_tensor_is_taken_by_its_values(factor, tmp_path):
    module, x = Turns(factor).eval(), rand(4, 6)
    (key,) = aotc.build(module, (x,), level=0, cache_dir=tmp_path).keys
    assert torch.equal(aotc.load(key=key, cache_dir=tmp_path, weights={"factor": factor})(x), module(x))
