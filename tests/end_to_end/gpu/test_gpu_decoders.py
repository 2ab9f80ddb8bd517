"""Compiled decoders on a GPU, against transformers."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

import aotc
from aotc.compiler.passes.tensor_parallel import split_tensors
from aotc.compiler.passes.transform import transform
from tests.support.decoders import PROMPTS, greedy, save_tiny
from tests.support.gpu import build_for_gpu, need_gpu
from tests.support.processes import ROOT, run_ranks, run_without_compiler

pytestmark = [pytest.mark.gpu, pytest.mark.compiled]
NEW = 12
LONG = [(7 * i) % 101 for i in range(100)]
GENERATE = """
    import warnings
    warnings.simplefilter("error", aotc.FallbackWarning)
    model = aotc.load(**given["bundle"], kv_cache_bytes=1 << 26)
    prompts, new = given["prompts"], given["new"]
    result = {
        "batches": [model.generate(prompts[:count], new, ignore_eos=True) for count in (1, 2, 3, 5)],
        "sampled": [model.generate(prompts[:n], new, top_p=0.9, seed=1)[0] for n in (1, 1, 3)],
        "stats": aotc.stats(model),
        "device": str(model.device),
    }
"""


def serve(bundle, eager, ranks=0, code=GENERATE):
    prompts = [*PROMPTS, LONG]
    given = {"bundle": bundle, "prompts": prompts, "new": NEW}
    results = run_ranks(ranks, code, given) if ranks else [run_without_compiler(code, given)]
    expected = [greedy(eager, prompt, NEW) for prompt in prompts]
    for result in results:
        assert result["batches"] == [expected[:count] for count in (1, 2, 3, 5)]
        assert result["sampled"] == results[0]["sampled"][:1] * 3 and result["sampled"][0] != expected[0]
    return results[0]


@pytest.fixture
def build(tmp_path, gpu_cache):
    def build(**options):
        key = build_for_gpu(tmp_path / "model", gpu_cache, batch_sizes=[1], **options)
        need_gpu()
        return {"model": tmp_path / "model", "cache_dir": gpu_cache, "key": key}

    return build


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_float32_tokens_equal_transformers_from_cuda_graphs(kind, tmp_path, build):
    eager = save_tiny(tmp_path / "model", kind)
    bundle = build(dtype="float32")
    stats = serve(bundle, eager)["stats"]
    assert stats["graph_replays"] >= 4 * (NEW - 1) and stats["prompt_graph_replays"] > 0


def allocated():
    """The bytes of tensors on the GPU. cuBLAS's workspaces, which belong to the process, are freed first."""
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


def test_rules_nan_and_closing_with_cuda_graphs(tmp_path, build):
    eager = save_tiny(tmp_path / "model", "llama", num_hidden_layers=1, vocab_size=256)
    bundle = build(dtype="float32") | {"kv_cache_bytes": 1 << 26}
    prompts, rules = (
        [*PROMPTS, LONG],
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2, "min_new_tokens": NEW},
    )
    tensors = [torch.tensor([ids]) for ids in prompts]
    expected = [
        eager.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, **rules)[
            0, -NEW:
        ].tolist()
        for ids in tensors
    ]
    with aotc.load(**bundle) as model:
        model.warmup()
        # Only the wait for an event, which brings a step's tokens, is allowed.
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert model.generate(prompts, NEW, **rules) == expected
            assert model.generate(prompts[0], NEW, top_k=1, min_p=0.5, **rules) == expected[0]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert aotc.stats(model)["graph_replays"] >= 2 * (NEW - 1)

    plain = greedy(eager, PROMPTS[2], NEW)
    poisoned = max(set(range(256)) - {*plain, *PROMPTS[2]})
    weights = {name: tensor.clone() for name, tensor in eager.state_dict().items()}
    weights["model.embed_tokens.weight"][poisoned] = torch.nan
    before = allocated()
    with aotc.load(**bundle, weights=weights) as model:
        for options in ({}, {"top_k": 1}, {"min_new_tokens": 1}):
            with pytest.raises(aotc.Error, match="hold NaN"):
                model.generate([poisoned] * 9, NEW, **options)
            assert model.generate(PROMPTS[2], NEW, ignore_eos=True) == plain
        stream = model.stream(PROMPTS[2], NEW, ignore_eos=True)
        assert [next(stream), next(stream)] == plain[:2] and torch.cuda.memory_allocated() > before
    assert allocated() <= before
    with pytest.raises(aotc.UsageError, match="closed"):
        next(stream)


def test_a_build_with_no_gpu_takes_the_launches_that_an_imported_bundle_timed(tmp_path, monkeypatch):
    eager = save_tiny(tmp_path / "model", "llama", num_hidden_layers=1)

    def build(cache, **options):
        built = aotc.build(
            tmp_path / "model", cache_dir=cache, target="cuda", level=3, batch_sizes=[1], **options
        )
        return built, {"model": tmp_path / "model", "cache_dir": cache, "key": built.keys[0]}

    timed, bundle = build(tmp_path / "with")
    serve(bundle, eager)
    archive = tmp_path / "timed.tar"
    for command in (
        ["export", "-o", archive, "--cache-dir", tmp_path / "with"],
        ["import", archive, "--cache-dir", tmp_path / "without"],
    ):
        subprocess.run([sys.executable, "-m", "aotc", *command], check=True)

    # Another compiler can reuse no artifact.
    monkeypatch.setattr("aotc.compiler.backend.toolchain.versions", lambda target: {"compiler": "another"})
    monkeypatch.setattr("aotc.compiler.backend.pool.host", SimpleNamespace(gpu=lambda index: None))
    recalled, bundle = build(tmp_path / "without", attention="paged")
    assert (
        recalled.compiled == timed.compiled and launches(recalled).keys() == launches(timed).keys() != set()
    )
    serve(bundle, eager)


def launches(built):
    actions = built.builds[0].outcome.manifest.stored.actions.values()
    return {name: choice for _, info in actions for name, choice in info.get("launches", {}).items()}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_bundle_tuned_on_the_first_card_runs_on_the_second(tmp_path, build):
    if torch.cuda.get_device_capability(0) != torch.cuda.get_device_capability(1):
        pytest.skip("needs two cards of one architecture")
    eager = save_tiny(tmp_path / "model", "llama", num_hidden_layers=1)
    result = serve(build(dtype="float32", level=3) | {"device": "cuda:1"}, eager)
    assert result["device"] == "cuda:1" and result["stats"]["graph_replays"] > 0


def test_two_ranks_that_share_a_card_equal_transformers(tmp_path, build):
    eager = save_tiny(tmp_path / "model", "llama", num_key_value_heads=2, vocab_size=102)
    bundle = build(dtype="float32", tp=2, level=1)
    assert serve(bundle, eager, ranks=2)["device"].startswith("cuda")


def test_nccl_collectives_are_captured_in_the_graph(tmp_path, build, monkeypatch):
    def split_for_one_rank(graph, surveyed, vocab_size, recipe):
        """That gives it every collective that two ranks would have."""
        (local,), _ = split_tensors(graph, 1, vocab_size)
        return transform(local, surveyed, vocab_size, recipe)

    monkeypatch.setattr("aotc.frontend.families.decoder.transform", split_for_one_rank)
    eager = save_tiny(tmp_path / "model", "llama", num_hidden_layers=1)
    bundle = build(dtype="float32")
    code = """
    import atexit, torch.distributed as dist
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    atexit.register(dist.destroy_process_group)
    captured, all_reduce = [], dist.all_reduce
    def watched(tensor, group):
        captured.append((dist.get_backend(group), torch.cuda.is_current_stream_capturing()))
        all_reduce(tensor, group=group)
    dist.all_reduce = watched
    """
    # One model is closed, and another still has its graphs at exit. NCCL would hang on either.
    ending = """
    result["captured"] = captured
    model.close()
    kept = aotc.load(**given["bundle"], kv_cache_bytes=1 << 26)
    assert kept.generate(prompts[:1], new, ignore_eos=True) == result["batches"][0]
"""
    result = serve(bundle, eager, ranks=1, code=code + GENERATE + ending)
    assert ["nccl", True] in result["captured"] and result["stats"]["graph_replays"] > 0


def assert_as_close_as_eager(model, exact):
    rounded = copy.deepcopy(exact)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16()
    for ids in (torch.tensor([LONG]).cuda(), torch.tensor([[5]]).cuda()):
        with torch.no_grad():
            truth = exact(ids).logits
            ours, eagers = (
                (m(input_ids=ids).logits.float() - truth).norm() / truth.norm() for m in (model, rounded)
            )
        print(f"relative distance from float32: aotc {ours:.4f}, eager {eagers:.4f}")
        assert ours <= 1.5 * eagers


def test_bfloat16_is_as_close_to_float32_as_eager_is(tmp_path, build):
    sizes = dict(hidden_size=512, intermediate_size=1408, num_attention_heads=8, num_key_value_heads=2)
    exact = save_tiny(tmp_path / "model", "qwen3", noise=0.02, head_dim=64, num_hidden_layers=4, **sizes)
    bundle = build(dtype="bfloat16")
    assert_as_close_as_eager(aotc.load(**bundle, kv_cache_bytes=1 << 26), exact.cuda())


def test_llama_1b_is_as_close_to_float32_as_eager_is(gpu_cache):
    folder = ROOT / "scripts" / "configs" / "llama-1b"
    key = build_for_gpu(folder, gpu_cache, batch_sizes=[1])
    need_gpu()
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.from_pretrained(folder)
        exact = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    options = {"weights": exact.state_dict(), "kv_cache_bytes": 1 << 28}
    assert_as_close_as_eager(aotc.load(folder, cache_dir=gpu_cache, key=key, **options), exact)
