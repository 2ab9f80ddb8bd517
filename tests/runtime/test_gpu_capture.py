"""CUDA graphs and streams in a process that also has those of torch.compile and of the caller."""

import pytest
import torch

from aotc.runtime.device import Gpu

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("rows", [8, 392, 4608])
def test_a_graph_outlives_the_freeing_of_every_cublas_workspace(rows, dtype):
    x, weight = (torch.randn(count, 12288, device="cuda").bfloat16() for count in (rows, 1024))
    bias, results = weight[:, 0].contiguous(), []

    def step():
        results[:] = torch.nn.functional.linear(x, weight, bias), x @ weight.T, x.float() @ weight.float().T

    gpu = Gpu(x.device, dtype)
    replay = gpu.capture(step)
    captured = list(results)
    # What torch.compile does when it records a graph.
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.ones(8 << 20, device="cuda") for _ in range(8)]
    replay()
    step()
    torch.testing.assert_close(captured, results, atol=0, rtol=0)
    assert all(tensor.eq(1).all() for tensor in others)


@pytest.mark.parametrize("make_stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_ordered_work_is_on_the_default_stream_and_leaves_the_callers_as_it_was(make_stream):
    gpu, callers = Gpu(torch.device("cuda")), make_stream()
    with torch.cuda.stream(callers):
        with gpu.in_order():
            assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert torch.cuda.current_stream() == callers
