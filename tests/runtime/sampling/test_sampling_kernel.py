"""The kernel that samples tokens, in Triton's interpreter and as a build compiles it, against torch's way."""

import ctypes
from functools import partial

import numpy as np
import pytest
import torch

from aotc.checker.sampling import check
from aotc.compiler.backend.pool import Pool
from aotc.compiler.check.trials import Wrong
from aotc.events import BuildSettings
from aotc.layers.sampling import CPU_SAMPLING, SamplingSpec, sampling_kernel
from aotc.platform import host
from aotc.platform.target import Target
from aotc.runtime.device import open_device
from aotc.runtime.execute.artifacts import open_artifact
from aotc.runtime.sampling.kernels import sample_on_cpu
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.sampler import Mode, Sampler, noise_key
from cache_store import Store, open_writer
from tests.support.interpreted_kernels import stand_ins

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CPU, INF = torch.device("cpu"), torch.inf
FILTERS = [
    SamplingParams(temperature, top_k=k, top_p=p, min_p=least)
    for temperature, k, p, least in [
        (0, 0, 1, 0),
        (1e-300, 0, 0.9, 0),
        (1.3, 0, 1, 0),
        (1.3, 0, 1, 0.3),
        (1.3, 1, 1, 0),
        (9.0, 7, 1, 0),
        (9.0, 200, 0.4, 0),
        (1.3, 0, 1e-9, 0),
        (1.3, 0, 0.3, 0),
        (1.3, 0, 0.9, 0.01),
    ]
]


def interpreted(width, dtype):
    (launch,) = stand_ins([sampling_kernel(SamplingSpec(width, dtype))]).values()
    return {dtype: launch}


def draw(kernels, logits, params, positions):
    """Each row's token and greatest logit. Row `n` has the settings `params[n]`."""
    sampler = Sampler(open_device(logits.device), len(params), logits.shape[1], kernels)
    for slot, each in enumerate(params):
        sampler.assign(slot, each, noise_key(slot, np.arange(3)))
    slots, best = torch.arange(len(logits), device=logits.device) % len(params), logits.new_zeros(len(logits))
    return sampler.choose(logits, slots, positions.to(logits.device), Mode.FILTERED, best), best


def hard_logits(width, dtype, rounds=1):
    """A row for each filter of each kind: flat, steep, with few values, mostly banned, and with outliers."""
    shape = (5, rounds * len(FILTERS), width)
    flat, steep, tied, banned, wild = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    banned[:, 3:], wild[:, ::2] = -INF, torch.finfo(dtype).min
    return torch.cat([flat * 0.05, steep * 6 + 30, tied.round(), banned, wild]).to(dtype)


def assert_as_torch(kernels, logits):
    positions = torch.arange(len(logits)) * 7
    tokens, best = draw(kernels, logits, FILTERS, positions)
    assert torch.equal(tokens, draw({}, logits, FILTERS, positions)[0])
    assert torch.equal(best, logits.amax(1))
    return tokens


def assert_distribution(kernels, logits, draws):
    """Five tokens tie for third place, and `top_p` is reached among them, so all of those are kept."""
    places = torch.tensor([6, 2, 0, 3, 4, 5, 7]) * (logits.shape[1] // 8)
    logits[:, places] = torch.tensor([11.0, 10.5, 9, 9, 9, 9, 9]).to(logits)
    params = [SamplingParams(1.5, top_k=12, top_p=0.7)]
    tokens, _ = draw(kernels, logits.expand(draws, -1), params, torch.arange(draws))
    seen, expected = tokens.bincount(minlength=logits.shape[1]).cpu() / draws, torch.zeros(logits.shape[1])
    expected[places] = (logits[0, places].float().cpu() / 1.5).softmax(0)
    assert ((seen - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


def assert_faults_are_reported(kernels, logits):
    logits[0, -2], logits[1, 3], logits[2] = torch.nan, INF, -INF
    tokens, best = draw(kernels, logits, FILTERS[-1:], torch.arange(4))
    torch.testing.assert_close(best, logits.amax(1), equal_nan=True, atol=0, rtol=0)
    assert ((tokens >= 0) & (tokens < logits.shape[1])).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_kernel_draws_the_tokens_that_torch_does(monkeypatch, dtype):
    monkeypatch.setattr("aotc.compiler.backend.gpu.kernels.sampling._MOST_LANES", 64)
    tokens = assert_as_torch(interpreted(301, dtype), hard_logits(301, getattr(torch, dtype)))
    assert len(tokens.unique()) > 20


def test_tokens_are_drawn_with_their_probabilities():
    assert_distribution(interpreted(16, "float32"), torch.full((1, 16), 4.0), 100)


def test_scores_that_are_not_finite_are_reported():
    assert_faults_are_reported(interpreted(40, "float16"), torch.randn(4, 40).half())


def test_the_check_of_a_build_notices_a_kernel_that_ignores_a_filter(monkeypatch):
    monkeypatch.setattr("aotc.checker.sampling._POSITIONS", (0,))
    spec, (launch,) = SamplingSpec(200, "float32"), interpreted(200, "float32").values()
    check(spec, launch, CPU)

    def without_top_p(tensors):
        return launch([tensors[0], tensors[1].index_fill(1, torch.tensor(2), 2.0), *tensors[2:]])

    with pytest.raises(Wrong, match="the token is wrong"):
        check(spec, without_top_p, CPU)


@pytest.mark.compiled
@pytest.mark.parametrize("target", [Target("x86-64-v3"), Target("x86-64-v4")], ids=str)
def test_the_cpu_kernel_draws_the_tokens_that_torch_does(tmp_path, target):
    if not host.cpu().runs(target):
        pytest.skip(f"needs a CPU that runs {target}")
    with open_writer(Store(tmp_path)) as writer, Pool(target, 1, writer, BuildSettings(jobs=1)) as pool:
        (built,) = pool.compile([CPU_SAMPLING])
    launch = partial(sample_on_cpu, ctypes.CDLL(str(tmp_path / built.file)))
    kernels = {"float32": launch, "bfloat16": launch}
    for width, dtype in [(49152, torch.float32), (5003, torch.bfloat16), (7, torch.float32)]:
        assert_as_torch(kernels, hard_logits(width, dtype, rounds=3))
    assert_distribution(kernels, torch.full((1, 100), 4.0), 20_000)
    assert_faults_are_reported(kernels, torch.randn(4, 40))


@pytest.mark.gpu
@pytest.mark.compiled
@pytest.mark.parametrize(("width", "dtype"), [(128256, "bfloat16"), (50257, "float16"), (101, "bfloat16")])
def test_compiled_kernels_draw_the_tokens_that_torch_does(tmp_path, width, dtype):
    jobs = {each: sampling_kernel(SamplingSpec(width, each)) for each in (dtype, "float32")}
    with open_writer(Store(tmp_path)) as writer, Pool(host.gpu(), 2, writer, BuildSettings(jobs=2)) as pool:
        built = dict(zip(jobs, pool.compile(list(jobs.values())), strict=True))
    kernels = {name: open_artifact(tmp_path / b.file, torch.device("cuda", 0)) for name, b in built.items()}
    logits = hard_logits(width, getattr(torch, dtype), rounds=6).cuda()
    # A request's tokens do not change when another's rules turn the logits into float32.
    assert torch.equal(assert_as_torch(kernels, logits), assert_as_torch(kernels, logits.float()))
    greedy, slots = (
        Sampler(open_device(logits.device), 0, width, kernels),
        logits.new_zeros(len(logits)).long(),
    )
    assert torch.equal(greedy.choose(logits, slots, slots, Mode.GREEDY).cpu(), logits.cpu().argmax(1))
    assert_distribution(kernels, logits[:1].clone(), 8000)
    assert_faults_are_reported(kernels, logits[:4].clone())
