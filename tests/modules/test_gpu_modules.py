"""Attached modules on a GPU, where each stretch between host cuts is a CUDA graph."""

import threading

import pytest
import torch

import aotc
from aotc.modules.containers import map_tensors
from tests.support.forwards import module_of
from tests.support.gpu import build_for_gpu, need_gpu
from tests.support.zoo import CASES, Scaled, compare, rand

pytestmark = [pytest.mark.gpu, pytest.mark.compiled, pytest.mark.filterwarnings("ignore:.*empty tensor")]


def to_gpu(call):
    moved = {}
    return map_tensors(call, lambda tensor: moved.setdefault(id(tensor), tensor.cuda()))


def attached(name, cache, level=2, sizes=(1,)):
    case = CASES[name]
    key = build_for_gpu(case.module(), cache, case.examples(), level=level, batch_sizes=sizes)
    need_gpu()
    return aotc.attach(case.module().cuda(), cache_dir=cache, key=key)


@pytest.mark.parametrize(
    ("name", "level"),
    [("size", 2), ("in place", 2), ("lookup", 2), ("convolutional", 2), ("branches", 0), ("ragged", 0)],
)
def test_results_equal_eagers(name, level, gpu_cache, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module = attached(name, gpu_cache, level, [1, 5])
    compare(CASES[name], module, CASES[name].module().cuda(), to_gpu)
    assert (aotc.stats(module)["graph_replays"] > 0) == (level == 2)


@torch.no_grad()
def test_graphs_follow_scalars_weights_and_threads_and_leave_results_alone(gpu_cache):
    module, wrong = attached("factor", gpu_cache, sizes=[1, 4]), []

    def check(rows, scale=1.0):
        x = rand(rows, 6).cuda() * scale
        result, expected = module(x), Scaled.forward(module, x)
        wrong.append(not torch.allclose(result, expected, atol=1e-3, rtol=1e-4))
        return result, expected

    kept = [check(4, scale) for scale in (1.0, 9.0, 0.1)]
    assert (aotc.stats(module)["graph_captures"], aotc.stats(module)["graph_replays"]) == (2, 6)
    check(3)
    assert aotc.stats(module)["graph_replays"] == 6
    module.load_state_dict(Scaled().state_dict())
    check(4)
    module.cpu().load_state_dict(Scaled().state_dict())
    with pytest.raises(aotc.CacheMiss, match="on cpu"):
        module(rand(4, 6).cuda())
    module.cuda()
    with torch.inference_mode():
        check(4)
    with torch.cuda.stream(torch.cuda.Stream()):
        check(4)
    threads = [threading.Thread(target=lambda n=n: [check(n) for _ in range(30)]) for n in (1, 3, 4, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 127
    for result, expected in kept:
        torch.testing.assert_close(result, expected, atol=1e-3, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("name", ["two reads", "nested", "transformer"])
def test_a_module_that_is_on_the_gpu_traces_there(name, tmp_path):
    case = CASES[name]
    aotc.build(case.module().cuda(), to_gpu(case.examples()), cache_dir=tmp_path, level=0)
    assert compare(case, aotc.attach(case.module().cuda(), cache_dir=tmp_path), case.module().cuda(), to_gpu)


def with_views(self, x):
    y = x.sin()
    return y, y[:, :3], x[0], x


@torch.no_grad()
def test_results_of_a_graph_share_memory_as_eagers_do(gpu_cache):
    key = build_for_gpu(module_of(with_views), gpu_cache, (rand(4, 6),), level=2, batch_sizes=[4])
    need_gpu()
    module = aotc.attach(module_of(with_views), cache_dir=gpu_cache, key=key, device="cuda")
    calls = [(x, x.sin(), module(x)) for x in (rand(4, 6).cuda(), rand(4, 6).cuda())]
    for x, expected, (y, head, row, given) in calls:
        head.zero_()
        row.zero_()
        expected[:, :3] = 0
        torch.testing.assert_close(y, expected)
        assert given is x and not x[0].any()
    assert aotc.stats(module)["graph_replays"] == 2


def normalized(self, x):
    return (x[self.rows] - self.mean.to(x.device)) * self.gain * self.weight


def normalizing():
    plain = {"rows": torch.tensor([2, 0]), "mean": torch.arange(6.0), "gain": torch.tensor(2.0)}
    return module_of(normalized, weight=torch.nn.Parameter(torch.ones(6)), **plain)


@torch.no_grad()
def test_tensors_that_stay_on_the_cpu_are_read_live(gpu_cache):
    key = build_for_gpu(normalizing(), gpu_cache, (rand(4, 6),), level=0, batch_sizes=[4])
    need_gpu()
    module, x = aotc.attach(normalizing().cuda(), cache_dir=gpu_cache, key=key), rand(4, 6).cuda()
    for _ in range(3):
        torch.testing.assert_close(module(x), normalized(module, x))
        module.mean.add_(1)
        module.gain.data.mul_(2)
    assert not aotc.stats(module)["fallbacks"]


@torch.no_grad()
def test_a_recorded_holder_may_have_modules_of_several_dtypes_and_devices(gpu_cache):
    need_gpu()

    def layers():
        return torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU()).eval()

    held = {"host": layers(), "wide": layers().cuda(), "narrow": layers().cuda().bfloat16()}

    def run(x):
        return held["narrow"](held["wide"](held["host"](x).cuda()).bfloat16())

    x = rand(4, 16)
    with aotc.record(held, cache_dir=gpu_cache) as recording:
        expected = run(x)
    notes = "\n".join(recording.result.builds[0].outcome.notes)
    assert "66.6% of the work" in notes and "it has weights on cpu" in notes and "replayed 3" in notes
    aotc.attach(held, cache_dir=gpu_cache)
    for _ in range(3):
        torch.testing.assert_close(run(x), expected, atol=0.02, rtol=0.02)
    stats = aotc.stats(held)
    assert sum(stats["calls"].values()) == 6 and stats["graph_replays"] and not stats["fallbacks"]


@torch.no_grad()
def test_a_graph_at_the_examples_size_sees_each_new_number(gpu_cache):
    def step(self, x, t):
        return x.double() * (t / 3) + torch.tensor([t], device=x.device)

    key = build_for_gpu(module_of(step), gpu_cache, (rand(1, 7), 5))
    need_gpu()
    module, x = aotc.attach(module_of(step).cuda(), cache_dir=gpu_cache, key=key), rand(1, 7).cuda()
    for t in (5, 700, 0.1, 1 + 2**-40):
        torch.testing.assert_close(module(x, t), step(None, x, t), rtol=1e-14, atol=1e-14)
    assert aotc.stats(module)["calls"] == {"1": 4} and aotc.stats(module)["graph_replays"] == 4
