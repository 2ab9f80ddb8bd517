"""`aotc.compile` on modules: what it builds, when, and what the next process finds."""

import copy
import os
import shutil
import threading
import warnings

import pytest
import torch
from torch import nn

import aotc
from aotc.api import on_demand
from aotc.cache.manifest import scan_manifests
from cache_store import Store
from tests.support.compiled_things import Net, Noisy, assert_same, rand, served
from tests.support.gpu import need_gpu
from tests.support.processes import run_without_compiler

pytestmark = pytest.mark.filterwarnings("ignore::aotc.FallbackWarning")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def pair(cls=Net, **options):
    """A compiled module, and an eager twin."""
    eager = cls().eval()
    return aotc.compile(copy.deepcopy(eager), **{"level": 0} | options), eager


def copy_if_new(source, target):
    return os.path.exists(target) or shutil.copy(source, target)


def bundles():
    return scan_manifests(Store(os.environ["AOTC_CACHE_DIR"]))[0]


def test_the_first_call_builds_and_says_so_and_the_rest_are_served(capsys):
    model, eager = pair()
    assert not os.path.exists(os.environ["AOTC_CACHE_DIR"])
    with pytest.warns(aotc.FallbackWarning, match="compiling Net at run time"):
        assert_same(model, eager, rand(2, 4))
    assert "Net is built" in capsys.readouterr().err
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(model, eager, rand(5, 4))
    assert served(model) == (1, 1, 1) and type(model) is Net


def test_later_builds_keep_what_earlier_ones_served_and_the_next_process_needs_no_compiler():
    for call in (lambda m: m(rand(2, 4)), lambda m: m(rand(2, 4), rand(2, 3)), lambda m: m.embed(rand(2, 4))):
        call(model := pair()[0])
        assert aotc.stats(model)["builds"] == 1
    code = """
        from tests.support.compiled_things import Net, assert_same, rand, served
        eager = Net().eval()
        model = aotc.compile(Net()).eval()
        model.load_state_dict(eager.state_dict())
        assert_same(model, eager, rand(3, 4))
        assert_same(model, eager, rand(5, 4), rand(5, 3))
        assert_same(model.embed, eager.embed, rand(1, 4))
        result = served(model)
    """
    assert run_without_compiler(code) == [3, 0, 0]


def test_bundles_that_two_processes_built_at_once_are_merged(tmp_path):
    calls = [(rand(2, 4),), (rand(2, 4), rand(2, 3))]
    for number, call in enumerate(calls):
        pair(cache_dir=tmp_path / str(number))[0](*call)
    shutil.copytree(tmp_path / "1", tmp_path / "0", dirs_exist_ok=True, copy_function=copy_if_new)
    for builds in (1, 0):
        model, eager = pair(cache_dir=tmp_path / "0")
        for call in calls * 2:
            assert_same(model, eager, *call)
        assert served(model) == (4 - builds, builds, builds)


def test_a_later_build_takes_the_options_of_the_bundle_that_it_adds_to():
    pair(batch_sizes=[3])[0](rand(2, 4))
    model = aotc.compile(Net().eval())
    model(rand(2, 4), rand(2, 3))
    model(rand(2, 4))
    assert served(model) == (1, 1, 1)
    assert {(each.recipe.level, each.recipe.batch_sizes) for each in bundles()} == {(0, (3,))}


def test_a_module_may_be_converted_or_changed_at_any_time():
    model, eager = pair()
    for change, builds in (("double", 1), ("float", 2), ("double", 2)):
        x = getattr(rand(2, 4), change)()
        for _ in range(2):
            assert_same(getattr(model, change)(), getattr(eager, change)(), x)
        assert aotc.stats(model)["builds"] == builds
    eager.head = nn.Linear(8, 5).double().eval()
    model.head = copy.deepcopy(eager.head)
    for _ in range(2):
        assert_same(model, eager, x)
    assert served(model) == (5, 3, 3)


@pytest.mark.parametrize("cls", [Net, Noisy])
@pytest.mark.parametrize("is_built", [False, True])
def test_training_gradients_and_autocast_run_eagerly_and_build_nothing(cls, is_built):
    model, eager = pair(cls)
    if is_built:
        model(rand(2, 4))
    with torch.enable_grad(), pytest.warns(aotc.FallbackWarning) as warned:
        gradients = [
            torch.autograd.grad(m(x := rand(2, 4).requires_grad_()).sum(), x) for m in (model, eager)
        ]
        for each in (model, eager):
            each.train().body.eval()
            each(rand(2, 4)).sum().backward()
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(model.body[0].weight.grad, eager.body[0].weight.grad)
    assert all(word in str([each.message for each in warned]) for word in ("requires grad", "training mode"))
    with torch.autocast("cpu"), pytest.warns(aotc.FallbackWarning, match="autocast"):
        assert_same(model.eval(), eager.eval(), rand(2, 4))
    assert served(model)[::2] == (0, is_built)


def test_a_call_is_built_as_it_came_even_if_the_forward_changes_it():
    class Popping(Net):
        def forward(self, features):
            return self.head(self.body(features.pop("x")))

    model, eager = pair(Popping)
    for rows in (2, 3):
        with torch.inference_mode():
            torch.testing.assert_close(model({"x": rand(rows, 4)}), eager({"x": rand(rows, 4)}))
    assert served(model) == (2, 1, 1)


def test_a_bound_forward_is_the_modules_own():
    eager = Net().eval()
    model = copy.deepcopy(eager)
    model.forward = forward = aotc.compile(model.forward, level=0)
    for rows in (2, 3):
        assert_same(forward, eager, rand(rows, 4))
    assert served(model) == served(forward) == (1, 1, 1)
    twin = copy.deepcopy(model)
    twin.head.bias += 1
    torch.testing.assert_close(twin(rand(2, 4)), eager(rand(2, 4)) + 1)
    assert_same(aotc.attach(copy.deepcopy(eager)), eager, rand(4, 4))


def test_an_object_that_holds_modules_is_compiled_in_place():
    eager = [Net().eval(), nn.Linear(3, 2).eval()]
    held = copy.deepcopy(eager)
    assert aotc.compile(held, level=0) is held
    for rows in (2, 3):
        assert_same(nn.Sequential(*held), nn.Sequential(*eager), rand(rows, 4))
    assert served(held) == (2, 2, 2)


def test_the_number_of_builds_is_bounded_across_processes(monkeypatch):
    class Branching(nn.Linear):
        def forward(self, x, name):
            return super().forward(x) * len(name)

    monkeypatch.setattr(on_demand, "MOST_BUILDS", 2)
    for builds in (2, 0):
        model, eager = pair(lambda: Branching(4, 2))
        with pytest.warns(aotc.FallbackWarning, match="built 2 times, which is the limit"):
            for name in ("a", "bb", "ccc", "dddd"):
                assert_same(model, eager, rand(2, 4), name)
        assert served(model) == (2 - builds, 2 + builds, builds)


def test_under_on_miss_error_nothing_is_built(monkeypatch):
    monkeypatch.setenv("AOTC_ON_MISS", "error")
    model, eager = pair(on_miss="build")
    with pytest.raises(aotc.CacheMiss, match="Net"):
        model(rand(2, 4))
    assert not bundles()
    with aotc.record(eager, level=0):
        eager(rand(2, 4))
    model, eager = pair()
    assert_same(model, eager, rand(3, 4))
    with pytest.raises(aotc.InputMismatch, match="bias"):
        model(rand(2, 4), rand(2, 3))
    assert served(model) == (1, 0, 0) and len(bundles()) == 1


@pytest.mark.parametrize("fault", ["no compiler", "no cache"])
def test_a_build_that_fails_is_reported_and_not_tried_again(fault, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "no-such-compiler")
    model, eager = pair(**{"level": 1} if fault == "no compiler" else {"cache_dir": tmp_path / "file/cache"})
    with pytest.warns(aotc.FallbackWarning) as warned:
        for rows in (2, 3, 2):
            assert_same(model, eager, rand(rows, 4))
    said = [str(each.message) for each in warned]
    assert sum("is compiling" in each for each in said) == 1
    assert ("no-such-compiler" if fault == "no compiler" else "file/cache") in said[-1]
    assert served(model) == (0, 3, 0)


def test_a_damaged_bundle_is_built_again():
    pair()[0](rand(2, 4))
    (bundle,) = bundles()
    (plan,) = [name for name in bundle.stored.files if name.endswith("forward.json")]
    path = Store(os.environ["AOTC_CACHE_DIR"]).root / plan
    path.chmod(0o644)
    path.write_text("{}")
    model, eager = pair()
    for rows in (2, 3):
        assert_same(model, eager, rand(rows, 4))
    assert served(model) == (1, 1, 1)


def test_a_call_that_enters_while_the_stand_in_is_out_builds_nothing_for_the_children():
    (model, eager), x = pair(), rand(2, 4)
    stand_in = vars(model).pop("forward")
    with torch.no_grad(), model.register_forward_pre_hook(lambda *_: vars(model).update(forward=stand_in)):
        torch.testing.assert_close(model(x), eager(x))
    with torch.no_grad():
        assert aotc.stats(model)["builds"] == 0
        model(x), model(x)
    assert aotc.stats(model)["builds"] == 1 and served(model)[0] == 1


def test_threads_get_their_own_results_and_share_one_build():
    (model, eager), failures, done = pair(), [], threading.Event()

    def work(rows):
        x = rand(rows, 4)
        wanted = eager(x).detach()
        try:
            while not done.wait(0.01):
                torch.testing.assert_close(torch.no_grad()(model)(x), wanted)
                if rows == 2 and served(model)[0] > 20:
                    break
        except Exception as error:
            failures.append(error)
        done.set()

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (2, 3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == [] and aotc.stats(model)["builds"] == 1


@pytest.mark.parametrize("how", ["argument", "variable"])
def test_it_can_be_turned_off(how, monkeypatch):
    monkeypatch.setenv("AOTC_DISABLE", "1" if how == "variable" else "0")
    model = Net()
    assert aotc.compile(model, disable=how == "argument") is model and "forward" not in vars(model)
    assert aotc.compile(disable=how == "argument")(rand) is rand


def test_fullgraph_refuses_a_part_that_stays_in_python():
    with pytest.raises(aotc.BuildError, match=r"fullgraph=True, but Noisy left in Python: compiled_things"):
        pair(Noisy, fullgraph=True)[0](rand(2, 4))
    with pytest.raises(aotc.BuildError, match="fullgraph=True"):
        pair(Noisy, fullgraph=True)[0](rand(2, 4))
    model, eager = pair(fullgraph=True)
    for rows in (2, 3):
        assert_same(model, eager, rand(rows, 4))
    assert served(model) == (1, 1, 1)


def test_dynamic_false_builds_for_each_size():
    model, eager = pair(dynamic=False)
    for rows in (2, 3, 2, 3):
        assert_same(model, eager, rand(rows, 4))
    assert served(model) == (2, 2, 2)


@pytest.mark.parametrize(
    ("options", "level"),
    [
        ({"backend": "eager"}, 0),
        ({"options": {"triton.cudagraphs": False}}, 1),
        ({"mode": "reduce-overhead"}, 2),
        ({"mode": "max-autotune", "dynamic": True}, 3),
        ({"options": {"max_autotune": True, "triton.cudagraphs": True}}, 3),
    ],
)
def test_torchs_arguments_choose_the_level(options, level, monkeypatch):
    aotc.build(nn.Linear(4, 2).eval(), (rand(2, 4),), level=0)
    monkeypatch.setenv("AOTC_ON_MISS", "error")
    model = aotc.compile(nn.Linear(4, 2).eval(), **options)
    if level:
        with pytest.raises(aotc.CacheMiss, match=rf"level.*0.*{level}"):
            model(rand(2, 4))
    else:
        model(rand(2, 4))
        assert served(model) == (1, 0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "reduce_overhead"}, "did you mean reduce-overhead"),
        ({"mode": "max-autotune-no-cudagraphs"}, "level 3"),
        ({"backend": "tvm"}, "backend cannot be 'tvm'"),
        ({"backend": print}, "backend cannot be"),
        ({"options": {"epilogue_fusion": True}}, "epilogue_fusion"),
        ({"options": ["max_autotune"]}, "options cannot be"),
        ({"mode": "max-autotune", "level": 1}, "different levels"),
        ({"fullgraph": "yes"}, "fullgraph cannot be"),
        ({"dynamic": "all"}, "dynamic cannot be"),
        ({"levl": 0}, "did you mean level"),
        ({"tp": 2}, "leave out tp"),
        ({"jobs": 0}, "jobs cannot be"),
        ({"key": "ab12", "on_miss": "build"}, "pinned"),
    ],
)
def test_a_bad_option_is_an_error_at_once(options, message):
    with pytest.raises(aotc.UsageError, match=message):
        aotc.compile(Net(), **options)


@pytest.mark.parametrize("thing", ["org/name", 3, nn.Module, int])
def test_what_cannot_be_compiled_is_an_error(thing):
    with pytest.raises(aotc.UsageError, match=r"not a module or a function|has no \w+ to compile"):
        aotc.compile(thing)


def test_a_child_that_is_reached_by_another_name_is_followed_by_that_name():
    class Routed(Net):
        def forward(self, x):
            return self.route[0](x)

    model, eager = Routed().eval(), nn.Linear(4, 8).eval()
    model.route = [model.body[0]]
    aotc.compile(model, level=0)(rand(2, 4))
    model.route[0] = eager
    assert_same(model, eager, rand(2, 4))


@pytest.mark.gpu
@pytest.mark.compiled
def test_the_first_call_says_which_device_to_build_for():
    need_gpu()
    model, eager = pair(level=2)
    model, eager, swish = model.cuda(), eager.cuda(), aotc.compile(nn.functional.silu, level=0)
    predict = aotc.compile(lambda x: eager(x).softmax(-1), level=0)
    for _ in range(4):
        assert_same(model, eager, x := rand(2, 4).cuda())
        assert_same(predict, predict.__wrapped__, x)
        for each in (x, x.cpu()):
            assert_same(swish, nn.functional.silu, each)
    assert (served(model), served(predict), served(swish)) == ((3, 1, 1), (3, 1, 1), (6, 2, 2))
    assert aotc.stats(model)["graph_replays"] > 0
