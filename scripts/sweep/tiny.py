"""Makes a tiny random model of any causal type, from transformers' default config for it."""

import copy
import re
from pathlib import Path

import torch
import transformers
import yaml
from transformers.models.auto import modeling_auto

VOCAB = 256
_MOST_PARAMETERS = 30_000_000
# A count in a config takes the size of the first pattern that matches its whole name. Windows and chunks are
# shorter than the sweep's prompts, so that each takes effect.
_SIZES = {
    r"qk_head_dim|(audio|conf)_.*": None,  # these follow from others, or are no part of the decoder
    r".*vocab(_size(_per_layer_input|_base)?)?": VOCAB,
    r"(original_)?max_position_embeddings|n_positions|n_ctx|max_seq_len|mamba_d_ssm": 128,
    r"(moe|shared).*intermediate_size|(expert_ffn|router)_hidden_size|q_lora_rank": 32,
    r"(.*(dense|only)_)?intermediate_size(_mlp)?|ffn_(dim|hidden_size)|dff|dim_ff": 96,
    r"(out_)?hidden_size|n_embd|d_model|lru_width": 64,
    r"((ple_|word_)?embed(ding|_proj)?|projection|vision_output|projector_(in|out)put)_dim": 64,
    r"qk_rope_head_dim|rotary_dim|(laurel|adapter|loop_gate)_rank": 8,
    r".*head_dim|dim_head|.*d_head|kv_channels|.*_lora_rank|hc_lowrank|rel_extent": 16,
    r"hidden_size_per_layer_input|query_pre_attn_scalar": 16,
    r"sliding_window|.*(window|chunk|state)_size|block_size|local_attention|.*d_state|.*floor(_scale)?": 8,
    r"index_topk|indexer_budget|(moe_)?(num|n)_(local_|routed_)?experts|mamba_(n|num)_heads": 8,
    r".*key(_value)?_heads|kv_n_heads|num_experts_per_tok(en)?|moe_(top_?)?k": 2,
    r"[no]_groups?|num_expert_group": 2,
    r"(.*_)?(attention|value|num|n)_heads|n_head|zero_expert_num|split_ngram_parts": 4,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
}
_DEPTH = r"num_(hidden_)?layers|n_layers?|depth"
_SETTINGS = yaml.safe_load(Path(__file__).with_name("settings.yaml").read_text())


def causal_types():
    """The model types that have a causal language model and are neither encoders nor encoder-decoders."""
    others = {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *_SETTINGS["not decoders"]}
    return [
        kind
        for kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if kind not in others and not getattr(transformers.CONFIG_MAPPING[kind], "is_encoder_decoder", False)
    ]


def tiny_config(kind):
    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**tiny_settings(default))


def tiny_settings(config):
    """The arguments that make a config of this class tiny, with those of its parts."""
    fields = {name: value for name, value in config.to_dict().items() if hasattr(type(config), name)}
    settings = {}
    for name, value in fields.items():
        is_count = type(value) is int and value > 0
        if name in config.sub_configs and value is not None:
            part = getattr(config, name)
            settings[name] = {"model_type": part.model_type, **tiny_settings(part)}
        elif is_count and re.fullmatch(_DEPTH, name):
            settings |= _few_layers(fields, name)
        elif is_count and (size := next((n for p, n in _SIZES.items() if re.fullmatch(p, name)), None)):
            settings[name] = size
        elif value and re.fullmatch(r"(pad|bos|eos)_token_id", name):
            settings[name] = 0
        elif value and name.endswith("softcapping"):
            settings[name] = 2.0
    if "kv_lora_rank" in fields and "qk_rope_head_dim" in fields:
        # Latent attention has a key for each head, and its `head_dim` is the part that RoPE turns.
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
        if "head_dim" in fields:
            settings["head_dim"] = settings.get("qk_rope_head_dim", 8)
    return settings | copy.deepcopy(_SETTINGS["types"].get(config.model_type, {}))


def _few_layers(fields, depth):
    """Keeps the first layer of each kind, and at least two."""
    count = fields[depth]
    lists = {name: each for name, each in fields.items() if isinstance(each, list) and len(each) == count}
    # A list whose entries are nearly all different numbers the layers, and does not sort them into kinds.
    telling = [each for each in lists.values() if len({repr(entry) for entry in each}) <= 8]
    firsts = {}
    for layer in range(count):
        firsts.setdefault(repr([each[layer] for each in telling]), layer)
    layers = [*firsts.values()] if len(firsts) > 1 else [0, 0]
    shortened = {
        name: [*range(len(layers))] if each == [*range(count)] else [each[layer] for layer in layers]
        for name, each in lists.items()
    }
    return {depth: len(layers), **shortened}


def save_tiny(kind, folder):
    """Saves a tiny model, whole if it is multimodal, and returns what transformers loads from the folder."""
    config = tiny_config(kind)
    is_multimodal = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        count = auto.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters; give it smaller sizes in settings.yaml")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    embeddings = model.get_input_embeddings().weight
    # Zero biases and unit norms would hide a fault. Noise in tied embeddings would make it repeat one token.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and not tensor.is_set_to(embeddings):
            tensor.add_(torch.randn_like(tensor), alpha=0.12)
    model.save_pretrained(folder)
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
