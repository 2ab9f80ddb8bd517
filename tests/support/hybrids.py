"""Tiny random hybrid decoders."""

from tests.support.decoders import save_tiny

HYBRIDS = {
    "bamba": dict(
        num_hidden_layers=4,
        attn_layer_indices=[2],
        mamba_n_heads=6,
        mamba_d_head=16,
        mamba_n_groups=2,
        mamba_d_state=8,
        mamba_chunk_size=16,
        max_position_embeddings=256,
    ),
    "lfm2": dict(
        num_hidden_layers=4,
        layer_types=["conv", "conv", "full_attention", "conv"],
        conv_bias=True,
        block_auto_adjust_ff_dim=False,
        max_position_embeddings=256,
    ),
    "qwen3_next": dict(
        layer_types=["linear_attention", "full_attention"],
        head_dim=16,
        mlp_only_layers=[0, 1],
        linear_num_key_heads=3,
        linear_num_value_heads=6,
        linear_key_head_dim=8,
        linear_value_head_dim=12,
        max_position_embeddings=256,
    ),
    "mamba": dict(
        state_size=5,
        time_step_rank=3,
        intermediate_size=None,
        tie_word_embeddings=False,
        max_position_embeddings=256,
    ),
    "kimi_linear": dict(
        layer_types=["linear_attention", "full_attention"],
        num_key_value_heads=6,
        kv_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=4,
        v_head_dim=6,
        mlp_layer_types=["dense"] * 2,
        linear_num_heads=3,
        linear_head_dim=8,
        max_position_embeddings=256,
    ),
}


def save_hybrid(folder, kind, **changes):
    """Saves a model and returns it. transformers' own states fade too fast for a wrong one to show."""
    model = save_tiny(folder, kind, **HYBRIDS[kind] | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data -= 4
    model.save_pretrained(folder)
    return model
