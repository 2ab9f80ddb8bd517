"""Tiny random decoders, and what transformers makes of them."""

import torch
import transformers

VOCAB = 101
PROMPTS = [[5, 9, 77, 3, 41, 8, 100, 0, 23, 64, 12], [7], [31, 2, 2, 90], [1, 50, 99, 14, 6, 6]]
_COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=48,
    intermediate_size=70,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=3,
    max_position_embeddings=128,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
_MIXED = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"], head_dim=16)
SETTINGS = {
    "llama": dict(attention_bias=True, mlp_bias=True),
    "qwen2": dict(tie_word_embeddings=True),
    "qwen3": dict(head_dim=16),
    "mistral": dict(sliding_window=5, num_key_value_heads=1),
    "gemma2": dict(_MIXED, attn_logit_softcapping=2.0, final_logit_softcapping=3.0, query_pre_attn_scalar=9),
    "gemma3_text": _MIXED,
    "phi3": {},
    "gpt2": dict(num_key_value_heads=None, intermediate_size=None, n_inner=70),
}


def tiny_config(kind, **changes):
    settings = _COMMON | SETTINGS.get(kind, {}) | changes
    return transformers.AutoConfig.for_model(kind, **{k: v for k, v in settings.items() if v is not None})


def save_tiny(folder, kind, seed=0, noise=0.15, **changes):
    """Saves a model whose every weight matters, biases and norms too, and returns it."""
    torch.manual_seed(seed)
    config = tiny_config(kind, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * noise)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def greedy(model, prompt, count):
    """The next `count` tokens, each from a whole forward pass of the eager model."""
    ids = torch.tensor([prompt], device=model.device)
    for _ in range(count):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids[0, len(prompt) :].tolist()
