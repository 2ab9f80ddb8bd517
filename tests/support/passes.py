"""What the tests of pipelines, adapters, quantization and experts share."""

import copy
import json

import torch
from safetensors.torch import save_file

import aotc
from aotc.cache.manifest import read_program
from aotc.quant.format import find_format
from aotc.quant.operators import quantize
from cache_store import Store
from tests.support.decoders import PROMPTS, greedy, save_tiny

NEW = 6
_ROUTED = dict(num_experts_per_tok=2, moe_intermediate_size=22, num_experts=5)
_LATENT = dict(
    num_key_value_heads=6,
    q_lora_rank=20,
    kv_lora_rank=12,
    qk_nope_head_dim=12,
    qk_rope_head_dim=4,
    v_head_dim=10,
)
EXPERTS = {
    "mixtral": dict(num_experts_per_tok=2, num_local_experts=5),
    "qwen3_moe": dict(_ROUTED, head_dim=16, norm_topk_prob=True),
    "qwen2_moe": dict(_ROUTED, shared_expert_intermediate_size=30),
    "olmoe": dict(num_experts_per_tok=3, num_experts=5),
    "gpt_oss": dict(num_experts_per_tok=2, num_local_experts=5, head_dim=16, sliding_window=5),
    "glm4_moe_lite": dict(_LATENT, num_experts_per_tok=2, moe_intermediate_size=22, n_routed_experts=6),
    "llama4_text": dict(
        num_experts_per_tok=2,
        num_local_experts=5,
        head_dim=16,
        no_rope_layers=[1, 0],
        attention_chunk_size=5,
        floor_scale=3,
        attn_scale=0.5,
    ),
}
# Code for `run_ranks`, which gives what `answers` does.
ANSWERS = f"""
    def answers(model):
        logits = [model(input_ids=torch.tensor([p])).logits[0].tolist() for p in {PROMPTS[:2]}]
        return {{"tokens": model.generate({PROMPTS}, {NEW}, ignore_eos=True), "logits": logits}}
"""


def save_model(folder, kind, **changes):
    """`save_tiny`, with any experts in transformers' plain loop."""
    model = save_tiny(folder, kind, **EXPERTS.get(kind, {}) | changes)
    model.set_experts_implementation("eager")
    return model


def answers(model):
    """A loaded model's tokens for a batch, and its logits for a prompt and for one token."""
    logits = [model(input_ids=torch.tensor([prompt])).logits[0].tolist() for prompt in PROMPTS[:2]]
    return {"tokens": model.generate(PROMPTS, NEW, ignore_eos=True), "logits": logits}


@torch.no_grad()
def assert_as_eager(result, eager, tolerance=2e-4):
    for logits, prompt in zip(result["logits"], PROMPTS[:2], strict=True):
        expected = eager(torch.tensor([prompt])).logits[0]
        torch.testing.assert_close(torch.tensor(logits), expected, atol=tolerance, rtol=tolerance)
    assert result["tokens"] == [greedy(eager, prompt, NEW) for prompt in PROMPTS]


def build(folder, cache, **choices):
    """The outcome of a build for the CPU, at -O0 unless told."""
    choices = {"level": 0, "target": "cpu"} | choices
    return aotc.build(folder, cache_dir=cache, **choices).builds[0].outcome


def programs(cache, manifest):
    """Each rank's plan."""
    return [read_program(Store(cache), manifest, rank, "backbone") for rank in range(manifest.recipe.ranks)]


def rounded(weight, kind):
    """`weight` as quantization by rows leaves it, worked out apart from aotc. int4's search is aotc's own."""
    if kind == "int4":
        rows = weight.flatten(0, -2)
        return find_format(kind).dequantize(*quantize(rows, kind))[:, : weight.shape[-1]].view(weight.shape)
    scale = weight.abs().amax(-1, keepdim=True) / {"int8": 127, "fp8": 448}[kind]
    steps = weight / scale
    return (steps.round() if kind == "int8" else steps.to(torch.float8_e4m3fn).to(weight.dtype)) * scale


@torch.no_grad()
def round_weights(eager, kind):
    """Rounds every matrix of `eager` but embeddings, a head that is tied to one, and routers."""
    tables = {module.weight for module in eager.modules() if isinstance(module, torch.nn.Embedding)}
    for module in eager.modules():
        name = type(module).__name__
        flipped = name == "Conv1D" or getattr(module, "is_transposed", False)
        for key, weight in module.named_parameters(recurse=False):
            if weight.dim() > 1 and weight not in tables and "Router" not in name and "bias" not in key:
                weight.copy_(rounded(weight.mT, kind).mT if flipped else rounded(weight, kind))
    return eager


@torch.no_grad()
def save_adapter(base, folder, rank):
    """Writes an adapter of every linear layer in peft's format, and returns `base` with it merged in."""
    merged, tensors = copy.deepcopy(base), {}
    for name, module in merged.named_modules():
        if isinstance(module, torch.nn.Linear):
            a, b = torch.randn(rank, module.in_features) / 8, torch.randn(module.out_features, rank) / 8
            tensors |= {
                f"base_model.model.{name}.lora_A.weight": a,
                f"base_model.model.{name}.lora_B.weight": b,
            }
            module.weight += 2 * b @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": r".*(_proj|lm_head)"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged
