"""Marks, and what stays in Python."""

import warnings

import pytest
import torch
from torch import nn

import aotc
from aotc.compiler.trace.branches import MAX_PATHS
from tests.support import plans
from tests.support.decoders import PROMPTS, save_tiny
from tests.support.processes import run_without_compiler
from tests.support.zoo import rand

pytestmark = pytest.mark.filterwarnings("ignore:.*left in Python")
CALLS = 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


@aotc.compilable
class Marked(Block):
    pass


@aotc.eager
class Untouched(Block):
    pass


@aotc.compilable
def swish(x, beta=1.0):
    return x * torch.sigmoid(beta * x)


@aotc.eager
def in_python(x):
    return x + 1


class Around(nn.Module):
    """Three blocks, and `between` called on the result of the first."""

    def __init__(self, between, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList([block(), block(), block()])
        self.gain, self.between, self.count, self.seen = nn.Parameter(torch.ones(330)), between, 0, []

    def forward(self, x):
        x = self.between(self, self.blocks[0](x))
        return self.blocks[2](self.blocks[1](x)) * self.gain[:6]


def sets_attribute(self, x):
    self.count += 1
    return x * self.count


def appends(self, x):
    self.seen.append(1)
    return x * len(self.seen)


def sets_global(self, x):
    global CALLS
    CALLS += 1
    return x


def prints(self, x):
    print("here")
    return x


def breaks(self, x):
    return x * len(str(x.sum().item()))


def many_paths(self, x):
    for column in range(5):
        if x[0, column] > 0:
            x = x + 1
    return x


def loops(self, x):
    while x.abs().max() < 10:
        x = x * 2
    return x


def squeezes(self, x):
    return x + (x[:, 0] > 0).nonzero().squeeze().dim()


BLOCKS = [["blocks.0", "blocks.1", "blocks.2"]]


@torch.no_grad()
def assert_attached_equals_eager(make, cache, sizes=(1, 4, 7)):
    torch.manual_seed(0)
    attached = aotc.attach(make().eval(), cache_dir=cache)
    torch.manual_seed(0)
    eager = make().eval()
    for x in (rand(rows, 6) for rows in sizes):
        torch.testing.assert_close(attached(x), eager(x))
    return aotc.stats(attached)


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (sets_attribute, r"changes Python state \(count\)"),
        (appends, r"changes Python state \(seen\)"),
        (sets_global, r"changes Python state \(CALLS\)"),
        (prints, "calls print"),
        (breaks, f"test_search.py:{breaks.__code__.co_firstlineno + 1}: "),
        (many_paths, f"more than {MAX_PATHS} paths"),
        (loops, f"more than {MAX_PATHS} paths"),
        (squeezes, "squeezes a dimension whose size depends on data"),
        (lambda self, x: in_python(x), "calls in_python, which is marked eager"),
    ],
)
def test_what_does_not_trace_stays_in_python_and_the_build_says_why(between, reason, tmp_path):
    module = Around(between).eval()
    with pytest.warns(UserWarning, match=f"Around left in Python: .*{reason}"):
        outcome = plans.build(module, (rand(4, 6),), tmp_path)
    assert (module.count, module.seen) == (0, [])
    assert 0.7 < outcome.manifest.report["compiled_share"] < 1
    assert plans.places(outcome) == BLOCKS
    assert assert_attached_equals_eager(lambda: Around(between), tmp_path)["calls"] == {"dynamic": 9}
    with pytest.raises(aotc.UsageError, match="only parts"):
        aotc.load(key=outcome.manifest.key, cache_dir=tmp_path, weights=module.state_dict())


def unchanged(self, x):
    return x


def test_only_marked_classes_are_compiled_and_their_children_not_again(tmp_path):
    outcome = plans.build(Around(unchanged, Marked).eval(), (rand(4, 6),), tmp_path)
    assert (plans.places(outcome), outcome.distinct) == (BLOCKS, 1)
    assert_attached_equals_eager(lambda: Around(unchanged, Marked), tmp_path)


def test_register_and_unregister_and_a_recipe_mark_other_peoples_classes(tmp_path):
    module, examples = Around(unchanged).eval(), (rand(4, 6),)
    linears = [[f"blocks.{index}.{name}" for index in range(3)] for name in ("down", "up")]
    aotc.register(nn.Linear)
    try:
        assert plans.places(plans.build(module, examples, tmp_path)) == linears
    finally:
        aotc.unregister(nn.Linear)
    assert plans.places(plans.build(module, examples, tmp_path)) == [[""]]
    (tmp_path / "marks.yaml").write_text("compilable: [Block]\n")
    assert plans.places(plans.build(module, examples, tmp_path, recipe=tmp_path / "marks.yaml")) == BLOCKS


@pytest.mark.parametrize(("cls", "options"), [(Untouched, {}), (Marked, {"eager": ["Marked"]})])
def test_an_eager_class_and_its_children_stay_in_python(cls, options, tmp_path):
    def make():
        return nn.Sequential(Block(), cls(), Block())

    outcome = plans.build(make().eval(), (rand(4, 6),), tmp_path, **options)
    assert plans.places(outcome) == [["0", "2"]]
    assert any(note.startswith("1 left in Python") and "marked eager" in note for note in outcome.notes)
    assert_attached_equals_eager(make, tmp_path)


def uses_swish(self, x):
    return swish(x) + swish(x[:, :3].t()).sum()


def test_a_marked_function_is_compiled_wherever_it_is_called(tmp_path):
    outcome = plans.build(Around(uses_swish).eval(), (rand(4, 6),), tmp_path)
    assert plans.places(outcome) == [[f"{__name__}:swish"]]
    assert assert_attached_equals_eager(lambda: Around(uses_swish), tmp_path)["calls"] == {"dynamic": 6}
    assert swish(torch.zeros(2, dtype=torch.float64)).dtype == torch.float64


def test_a_marked_function_alone_is_dynamic_in_every_size(tmp_path):
    plans.build(swish, (rand(4, 6),), tmp_path)
    aotc.attach(swish, cache_dir=tmp_path)
    try:
        for x in (rand(1, 1), rand(9, 2), rand(1, 30)):
            torch.testing.assert_close(swish(x), x * x.sigmoid())
        assert aotc.stats(swish)["calls"] == {"dynamic": 3}
    finally:
        aotc.detach(swish)


def by_rows(self, x):
    return torch.stack([row * index for index, row in enumerate(x)])


def test_a_path_for_each_size_is_built_for_known_sizes_and_warns_at_others(tmp_path):
    outcome = plans.build(Around(by_rows).eval(), (rand(4, 6),), tmp_path, batch_sizes=[1])
    assert any("each size of dimension 0 of x takes its own path" in note for note in outcome.notes)
    with warnings.catch_warnings(action="error"):
        assert_attached_equals_eager(lambda: Around(by_rows), tmp_path, (1, 4))
    with pytest.warns(aotc.FallbackWarning):
        assert_attached_equals_eager(lambda: Around(by_rows), tmp_path, (7,))


def test_a_transformers_model_goes_on_using_its_own_generate(tmp_path):
    model = save_tiny(tmp_path / "model", "llama")
    model.set_attn_implementation("sdpa")  # as `from_pretrained` chooses
    outcome = plans.build(model, {"input_ids": torch.tensor(PROMPTS[:1])}, tmp_path / "cache")
    assert 0.98 < outcome.manifest.report["compiled_share"] < 1
    assert ["model.layers.0", "model.layers.1"] in plans.places(outcome)
    code = """
        import transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(given["root"] + "/model")
        batches = [torch.tensor([[5, 9, 77]]), torch.tensor([[4], [8]]), torch.tensor([[4, 5, 6, 7]] * 3)]
        run = lambda: [model.generate(ids, max_new_tokens=6, do_sample=False).tolist() for ids in batches]
        expected = run()
        aotc.attach(model, cache_dir=given["root"] + "/cache")
        result = [run() == expected, aotc.stats(model)]
    """
    allowed = ("transformers", "torch._dynamo", "torch._inductor", "triton")  # transformers imports them
    same, stats = run_without_compiler(code, {"root": tmp_path}, allowed)
    assert same and stats["calls"] == {"dynamic": 3 * 6 * 6} and not stats["fallbacks"]


def test_a_transformers_output_class_comes_back_as_itself(tmp_path):
    import transformers

    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    inputs = {"input_ids": torch.randint(20, (2, 5))}
    with torch.no_grad():
        expected = model(**inputs)
        assert plans.places(plans.build(model, inputs, tmp_path)) == [[""]]
        result = aotc.attach(model, cache_dir=tmp_path)(**inputs)
    assert type(result) is type(expected)
    torch.testing.assert_close(result.to_tuple(), expected.to_tuple())
