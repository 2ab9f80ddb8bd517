"""A tiny random model with each kind of vision tower, and transformers' own processor for it."""

import copy
import sys
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from aotc.runtime.io.processors import processor_class

IMAGE, START, END, BREAK, VIDEO, AUDIO = 98, 97, 96, 95, 99, 94
_TEXT = dict(
    vocab_size=101,
    hidden_size=32,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    max_position_embeddings=512,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
_TOWER = dict(hidden_size=16, intermediate_size=20, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
# The window is shorter than an image.
_GEMMA = dict(_TEXT, sliding_window=6, layer_types=["sliding_attention", "full_attention"])
_QWEN_ROPE = dict(rope_type="default", rope_theta=10.0, mrope_section=[4, 2, 2])
_QWEN_TOWER = dict(
    depth=2,
    hidden_size=16,
    intermediate_size=20,
    num_heads=2,
    out_hidden_size=32,
    patch_size=4,
    num_position_embeddings=25,
)
SETTINGS = {
    "qwen3_vl": dict(
        text_config=dict(_TEXT, rope_parameters=_QWEN_ROPE),
        vision_config=dict(_QWEN_TOWER, deepstack_visual_indexes=[0, 1]),
        video_token_id=VIDEO,
    ),
    "llava": dict(
        text_config=dict(_TEXT, model_type="llama", num_hidden_layers=1),
        vision_config=dict(_TOWER, model_type="clip_vision_model", image_size=12),
    ),
    "mistral3": dict(
        text_config=dict(_TEXT, model_type="mistral", num_hidden_layers=1),
        vision_config=dict(_TOWER, model_type="pixtral", num_hidden_layers=1, head_dim=8, image_size=48),
    ),
    "gemma3": dict(
        text_config=_GEMMA,
        vision_config=dict(_TOWER, num_hidden_layers=1, image_size=24, vision_use_head=False),
        mm_tokens_per_image=9,
    ),
    "gemma4": dict(
        text_config=dict(
            _GEMMA,
            global_head_dim=16,
            vocab_size_per_layer_input=101,
            hidden_size_per_layer_input=4,
            use_bidirectional_attention="vision",
        ),
        vision_config=dict(
            _TOWER,
            num_hidden_layers=1,
            num_key_value_heads=1,
            head_dim=8,
            pooling_kernel_size=2,
            position_embedding_size=64,
            standardize=True,
        ),
        boi_token_id=START,
        eoi_token_id=END,
        video_token_id=VIDEO,
        audio_token_id=AUDIO,
    ),
}
_SQUARE = {"height": 12, "width": 12}
# For each kind: the image processor's module, class and settings; the processor's; the
# names of the special tokens; and what the chat template writes for an image.
_PROCESSORS = {
    "qwen3_vl": (
        ("qwen2_vl", "Qwen2VL", dict(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})),
        ("qwen3_vl", "Qwen3VL", dict(video_processor=None)),
        {IMAGE: "<|image_pad|>", START: "<|vision_start|>", END: "<|vision_end|>", VIDEO: "<|video_pad|>"},
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
    "llava": (
        ("clip", "CLIP", dict(size={"shortest_edge": 12}, crop_size=_SQUARE)),
        (
            "llava",
            "Llava",
            dict(patch_size=4, num_additional_image_tokens=1, vision_feature_select_strategy="default"),
        ),
        {IMAGE: "<image>"},
        "<image>",
    ),
    "mistral3": (
        ("pixtral", "Pixtral", dict(patch_size=4, size={"longest_edge": 48})),
        ("pixtral", "Pixtral", dict(patch_size=4, spatial_merge_size=2)),
        {IMAGE: "[IMG]", END: "[IMG_END]", BREAK: "[IMG_BREAK]"},
        "[IMG]",
    ),
    "gemma3": (
        ("gemma3", "Gemma3", dict(size={"height": 24, "width": 24})),
        ("gemma3", "Gemma3", dict(image_seq_length=9)),
        {IMAGE: "<image_soft_token>", START: "<start_of_image>", END: "<end_of_image>"},
        "<start_of_image>",
    ),
    "gemma4": (
        ("gemma4", "Gemma4", dict(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)),
        ("gemma4", "Gemma4", dict(feature_extractor=None, video_processor=None)),
        {IMAGE: "<|image|>", START: "<|image>", END: "<image|>", VIDEO: "<|video|>", AUDIO: "<|audio|>"},
        "<|image|>",
    ),
}
_ROLES = {IMAGE: "image_token", START: "boi_token", END: "eoi_token", AUDIO: "boa_token", VIDEO: "eoa_token"}


def save_tiny(folder, kind, settings=None):
    """Saves a model whose every weight matters, and returns it."""
    torch.manual_seed(0)
    settings = copy.deepcopy(settings or SETTINGS[kind])
    config = transformers.AutoConfig.for_model(kind, image_token_id=IMAGE, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for tensor in model.state_dict().values():
        tensor.add_(torch.randn_like(tensor) * 0.15)
    model.save_pretrained(folder)
    return model


def save_processor(folder, kind):
    """Saves the tokenizer and the image processor, and returns the whole processor."""
    (module, name, options), (package, whole, settings), special, mark = _PROCESSORS[kind]
    tokenizer = _tokenizer(special)
    tokenizer.chat_template = (
        "w4{{ '\\n' }}{% for p in messages[0].content %}"
        f"{{{{ '{mark}' if p.type == 'image' else p.text }}}}{{% endfor %}} w5"
    )
    images = processor_class(f"{module}.image_processing_pil_{module}.{name}ImageProcessorPil")(**options)
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    # With no torchvision, Pixtral's processor must find a function in Pillow's module, and video is left out.
    with pytest.MonkeyPatch.context() as patch:
        fast = f"transformers.models.{module}.image_processing_{module}"
        patch.setitem(sys.modules, fast, sys.modules[images.__module__])
        cls = processor_class(f"{package}.processing_{package}.{whole}Processor")
    with mock.patch.object(cls, "check_argument_for_proper_class"):
        return cls(
            image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **settings
        )


def _tokenizer(special):
    """Words, and runs of line breaks, as in Gemma's vocabulary."""
    names = special | {90 + count: "\n" * count for count in (1, 2, 3)}
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({names.get(i, f"w{i}"): i for i in range(101)}, "w3")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(r"\n+|\S+"), "removed", invert=True
    )
    inner.add_special_tokens(list(special.values()))
    roles = {role: special[token] for token, role in _ROLES.items() if token in special}
    return transformers.TokenizersBackend(
        tokenizer_object=inner, pad_token="w0", padding_side="left", extra_special_tokens=roles
    )


def noise(width, height):
    from PIL import Image

    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8))


def tensors_of(processor, texts, images):
    """What the processor gives for a chat of each of `texts` after its images."""
    chats = [
        [{"role": "user", "content": [*[{"type": "image"}] * len(shown), {"type": "text", "text": text}]}]
        for text, shown in zip(texts, images, strict=True)
    ]
    prompts = [processor.apply_chat_template(chat) for chat in chats]
    return dict(
        processor(text=prompts, images=images if any(images) else None, padding=True, return_tensors="pt")
    )
