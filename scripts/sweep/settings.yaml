# What tiny.py's rules cannot work out from a default config.

# These have a causal head, but read an encoder's output, several codebooks, or another model's states.
not decoders:
  [bert-generation, gemma4_assistant, gemma4_unified_assistant, musicgen, musicgen_melody, trocr, xlnet]

types:
  # The default has no attention layer, or has its first one past the second layer.
  bamba: {attn_layer_indices: [1]}
  granitemoehybrid: {layer_types: [linear_attention, full_attention]}
  jamba: {attn_layer_offset: 1, attn_layer_period: 2, mamba_dt_rank: 8}
  recurrent_gemma: {num_hidden_layers: 3}

  # The default leaves out a kind of layer that checkpoints have.
  lfm2: {full_attn_idxs: [1], layer_types: [conv, full_attention]}
  lfm2_moe: {layer_types: [conv, full_attention]}
  minimax_m3_vl_text:
    index_block_size: 4
    index_n_heads: 2
    index_topk_blocks: 2
    layer_types: [full_attention, indexed_attention]
    mlp_layer_types: [dense, sparse]

  # Other settings number the layers.
  dory:
    layer_types: [sliding_attention, full_attention, sliding_attention]
    n_input_layers: 1
    n_output_layers: 1
    n_recurrent_layers: 1
    num_hidden_layers: 3
  gemma3n_text:
    activation_sparsity_pattern: [0.9, 0.0, 0.9, 0.0]
    intermediate_size: [96, 96, 96, 96]
    layer_types: [sliding_attention, full_attention, sliding_attention, full_attention]
    num_hidden_layers: 4
    num_kv_shared_layers: 2
  gpt_neo: {attention_types: [[[local, global], 1]]}
  hrm_text: {num_hidden_layers: 8, num_layers_per_stack: 1}
  inkling2_loop_text: {loop_layer_index_end: 1, loop_layer_index_start: 0}
  kolibri1_1:
    index_compression: 2
    index_num_heads: 2
    index_num_local_tokens: 2
    index_num_sink_tokens: 2
    index_pool_size: 16
    kv_source_layers: [0, 1, 1]
    layer_types: [sliding_attention, indexed_attention, indexed_attention]
    mlp_only_layers: [0]
    num_hidden_layers: 3
  mllama_text_model: {cross_attention_layers: [1]}
  zamba:
    attention_head_dim: 32
    attention_hidden_size: 128
    layers_block_type: [linear_attention, hybrid, hybrid]
    num_hidden_layers: 3
    num_key_value_heads: 4
    tie_word_embeddings: false

  # The default leaves a size unset.
  deepseek_v2: {first_k_dense_replace: 1, num_experts_per_tok: 2}
  dots1: {first_k_dense_replace: 1, n_routed_experts: 8, n_shared_experts: 1, num_experts_per_tok: 2}
  hunyuan_v1_dense: {head_dim: 16}
  hunyuan_v1_moe: {head_dim: 16, moe_topk: 2, num_experts: 8}
  ministral: {head_dim: 16}
  nemotron: {num_key_value_heads: 2}
  qwen4_exp_text:
    {indexer_budget: 8, indexer_compress_ratio: 2, indexer_head_dim: 16, indexer_kv_heads: 1, indexer_n_heads: 2}

  # A size must agree with another.
  blt_local_decoder: {hidden_size_global: 64}
  blt_local_encoder: {hidden_size_global: 64}
  dbrx:
    attn_config: {clip_qkv: 2.0, kv_n_heads: 2, rope_theta: 10000.0}
    ffn_config: {ffn_hidden_size: 64, hidden_size: 64, moe_num_experts: 4, moe_top_k: 2}
  dots3_note_text: {head_dim: 24, per_layer_config: {}}
  falcon: {num_kv_heads: 4}
  gemma3: {boi_token_index: 253, eoi_token_index: 254, image_token_index: 255}
  mamba2: {num_heads: 8}
  zamba2: {num_key_value_heads: 4}
  zaya: {num_experts_per_tok: 1}

  # Eager's forward ignores this window, and its cache does not.
  moshi: {sliding_window: 128}

  # The sections of a RoPE with several axes must add up to half of a head.
  cohere_compass_text:
    layer_types: [sliding_attention, full_attention]
    rope_parameters:
      full_attention: null
      sliding_attention: {mrope_section: [2, 3, 3], rope_theta: 10000.0, rope_type: default}
  glm4v_text: &three_axes
    rope_parameters: {mrope_section: [4, 2, 2], rope_theta: 10000.0, rope_type: default}
  qwen2_5_vl_text: *three_axes
  qwen3_vl_text: *three_axes
