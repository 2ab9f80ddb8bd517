"""Decoders in 16 bits and of odd sizes, while requests come and go. Only these take the fastest kernels."""

import copy

import pytest
import torch

import aotc
from tests.support.gpu import build_for_gpu, need_gpu
from tests.support.passes import save_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.compiled,
    pytest.mark.filterwarnings("error::aotc.FallbackWarning"),
]
VOCAB = 1003
MODELS = {
    "qwen3_moe": (
        dict(hidden_size=1032, num_key_value_heads=2, head_dim=96, moe_intermediate_size=200, num_experts=11),
        dict(dtype="float16"),
    ),
    "gpt_oss": (
        dict(hidden_size=520, intermediate_size=264, head_dim=80, sliding_window=70),
        dict(dtype="bfloat16"),
    ),
    "llama": (
        dict(
            hidden_size=1048,
            intermediate_size=2056,
            num_attention_heads=2,
            head_dim=144,
            num_key_value_heads=1,
        ),
        dict(dtype="bfloat16"),
    ),
    "gemma2": (
        dict(hidden_size=264, intermediate_size=1096, head_dim=40, sliding_window=70),
        dict(dtype="float16", lora_rank=8),
    ),
}
# Each request's prompt and answer, in tokens. Up to 70 run at once, and then ever fewer.
LENGTHS = [(1 + 37 * n % 61 if n % 6 else 250 + 11 * n, 90 - 8 * (n % 3) + n // 2) for n in range(70)]


def save(folder, kind):
    changes = dict(MODELS[kind][0], vocab_size=VOCAB, max_position_embeddings=2048)
    return save_model(folder, kind, noise=0.02, **changes)


def staggered(model, prompts, **options):
    """The parts of each answer, when every prompt joins those before it."""
    parts, streams = [], []
    for prompt, (_, new) in zip(prompts, LENGTHS, strict=True):
        streams.append(model.stream(prompt, new, ignore_eos=True, details=True, **options))
        parts.append([next(streams[-1])])
    return [[*first, *stream] for first, stream in zip(parts, streams, strict=True)]


@torch.no_grad()
def logprobs(eager, prompts, answers):
    """Those of the whole vocabulary, for each token of the answers."""
    rows = []
    for prompt, parts in zip(prompts, answers, strict=True):
        ids = [*prompt, *(token for part in parts for token in part.token_ids)]
        rows.append(eager(torch.tensor([ids[:-1]], device=eager.device)).logits[0, len(prompt) - 1 :])
    return torch.cat(rows).float().log_softmax(1)


def assert_as_accurate_as_eager(model, exact, dtype):
    exact, rounded = exact.to(model.device), copy.deepcopy(exact).to(model.device)
    for wide, narrow in zip(exact.parameters(), rounded.parameters(), strict=True):
        narrow.data = narrow.data.to(getattr(torch, dtype))
        wide.data = narrow.data.float()
    generator = torch.Generator().manual_seed(0)
    for options in ({"logprobs": 0, "temperature": 1.0, "top_p": 0.9, "seed": 0}, {}):
        prompts = [torch.randint(VOCAB, (length,), generator=generator).tolist() for length, _ in LENGTHS]
        answers = staggered(model, prompts, **options)
        parts = [part for each in answers for part in each]
        tokens = torch.tensor([[token] for part in parts for token in part.token_ids], device=model.device)
        truth, eagers = (logprobs(each, prompts, answers) for each in (exact, rounded))
        right, spread = truth.gather(1, tokens)[:, 0], (eagers - truth).abs()
        if options:
            ours = (
                right.new_tensor([each.logprob for part in parts for each in part.logprobs]) - right
            ).abs()
        else:
            # How much less likely each greedy token is than the likeliest.
            ours = truth.amax(1) - right
        # A near tie between two experts gives either side a few large errors.
        for measure, factor in ((torch.median, 1.25), (torch.mean, 1.5), (torch.max, 2)):
            print(f"{measure.__name__} error: aotc {measure(ours):.2g}, eager {measure(spread):.2g}")
            assert measure(ours) <= factor * measure(spread)


@pytest.mark.parametrize("kind", MODELS)
def test_requests_that_overlap_are_as_accurate_as_eager(kind, tmp_path, gpu_cache):
    exact, options = save(tmp_path / "model", kind), MODELS[kind][1]
    key = build_for_gpu(tmp_path / "model", gpu_cache, batch_sizes=[1, 4], **options)
    need_gpu()
    model = aotc.load(tmp_path / "model", cache_dir=gpu_cache, key=key, kv_cache_bytes=1 << 29)
    assert_as_accurate_as_eager(model, exact, options["dtype"])
    assert aotc.stats(model)["prompt_graph_replays"] > len(LENGTHS)
