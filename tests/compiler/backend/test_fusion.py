"""Counts the kernels that a qwen3 layer's piece launches on a GPU, beside eager's for the same span."""

import re

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from aotc.compiler.backend.jobs import PieceJob
from aotc.compiler.backend.pool import Pool
from aotc.events import BuildSettings
from aotc.ir.plan import Call
from aotc.platform.target import Target
from cache_store import Store, open_writer
from tests.support.decoders import tiny_config
from tests.support.passes import build, programs

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch"),
]
# The layer of Qwen3-8B.
SIZES = dict(
    hidden_size=4096, intermediate_size=12288, num_attention_heads=32, num_key_value_heads=8, head_dim=128
)


def eager_launches(config):
    """The operators that are no views, from the first layer's attention to the second's, for one token."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and op is not torch.ops.aten._unsafe_view.default:
                calls.append(str(op))
            return op(*args, **(kwargs or {}))

    def attention(module, q, *others, **options):
        calls.append("attention")
        return q.transpose(1, 2), None

    transformers.AttentionInterface.register("marked", attention)
    with torch.device("meta"), torch.no_grad():
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="marked")
        with Recorder():
            model(torch.zeros(1, 1, dtype=torch.long), use_cache=False)
    first, second = (index for index, name in enumerate(calls) if name == "attention")
    return calls[first + 1 : second]


def test_the_norms_of_q_and_k_are_one_kernel_with_rope(tmp_path):
    config = tiny_config("qwen3", **SIZES)
    config.save_pretrained(tmp_path / "model")
    (program,) = programs(
        tmp_path / "cache", build(tmp_path / "model", tmp_path / "cache", dtype="bf16").manifest
    )
    _, piece, _ = (program.pieces[s.piece] for s in program.variants[0].steps if isinstance(s, Call))
    options = BuildSettings(dump=tmp_path)
    with open_writer(Store(tmp_path / "cache")) as writer, Pool(Target("sm_90"), 2, writer, options) as pool:
        pool.compile([PieceJob(piece, dict.fromkeys(piece.batch, 1), "layer")])
    body = (tmp_path / "layer.cpp").read_text().partition("::run_impl(")[2]
    ours, eager = re.findall(r"\b(?:call_|aoti_torch_cuda_)(\w+)\(", body), eager_launches(config)
    print(f"aotc: {len(ours)} kernels {ours}\neager: {len(eager)} kernels {eager}")

    assert [name.rpartition("_")[0] for name in ours] == ["row_products"] * 4 + ["split_heads"]
    assert len(eager) >= 5 * len(ours)
