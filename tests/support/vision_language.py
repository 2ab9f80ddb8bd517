"""Tiny random vision-language models, inputs like those of their processors, and transformers' results."""

import json

import tokenizers
import torch
import transformers

IMAGE, START, END = 98, 97, 96
_TEXT = dict(
    vocab_size=101,
    hidden_size=48,
    intermediate_size=70,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=3,
    max_position_embeddings=256,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
_TILES = dict(
    text_config=dict(_TEXT, model_type="llama"),
    vision_config=dict(
        hidden_size=32,
        intermediate_size=44,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=24,
        patch_size=4,
    ),
    scale_factor=2,
    pad_token_id=0,
)
SETTINGS = {
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "qwen2_5_vl": dict(
        text_config=dict(
            _TEXT, rope_parameters=dict(rope_type="default", rope_theta=10.0, mrope_section=[1, 1, 2])
        ),
        vision_config=dict(
            depth=3,
            hidden_size=32,
            intermediate_size=44,
            num_heads=2,
            out_hidden_size=48,
            patch_size=4,
            window_size=16,
            fullatt_block_indexes=[1],
        ),
        vision_start_token_id=START,
        vision_end_token_id=END,
        video_token_id=99,
    ),
}


def save_tiny(folder, kind, noise=0.15, **text):
    """Saves a model whose every weight matters, and returns it."""
    torch.manual_seed(0)
    settings = SETTINGS[kind] | {"text_config": SETTINGS[kind]["text_config"] | text}
    settings["vision_config"] = dict(settings["vision_config"])
    config = transformers.AutoConfig.for_model(kind, image_token_id=IMAGE, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * noise)
    model.save_pretrained(folder)
    return model


def batch(kind, rows, side=24, seed=0):
    """A left-padded batch. A row lists its images, each as the grid of its tokens; tiles ignore the grid."""
    generator = torch.Generator().manual_seed(seed)
    is_tiled = kind != "qwen2_5_vl"

    def words(count):
        return torch.randint(3, 90, (count,), generator=generator).tolist()

    prompts = []
    for number, grids in enumerate(rows):
        counts = [(side // 8) ** 2 if is_tiled else height * width for height, width in grids]
        shown = [token for count in counts for token in (START, *[IMAGE] * count, END, *words(1))]
        prompts.append(words(2) + shown + words(3 + number))
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    tensors = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if not any(rows):
        return tensors
    if is_tiled:
        pixels = torch.zeros(len(rows), max(map(len, rows)), 3, side, side)
        for tiles, grids in zip(pixels, rows, strict=True):
            tiles[: len(grids)].normal_(generator=generator)
        return tensors | {"pixel_values": pixels, "pixel_attention_mask": (pixels[:, :, 0] != 0).long()}
    grid = torch.tensor([(1, 2 * height, 2 * width) for grids in rows for height, width in grids])
    pixels = torch.randn(int(grid.prod(1).sum()), 3 * 2 * 4 * 4, generator=generator)
    return tensors | {
        "pixel_values": pixels,
        "image_grid_thw": grid,
        "mm_token_type_ids": (ids == IMAGE).int(),
    }


def assert_logits_match(model, eager, tensors, tolerance=2e-4):
    with torch.no_grad():
        expected = eager(**tensors).logits
    kept = tensors["attention_mask"].bool()
    torch.testing.assert_close(
        model(**tensors).logits.cpu()[kept], expected[kept], atol=tolerance, rtol=tolerance
    )


def greedy(eager, tensors, count):
    """The new tokens of each row, from transformers' own `generate`."""
    options = dict(max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=0)
    return eager.generate(**tensors, **options)[:, tensors["input_ids"].shape[1] :].tolist()


def save_processor(folder, kind):
    names = {IMAGE: "<image>", START: "<fake_token_around_image>", END: "<global-img>"}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({names.get(i, f"w{i}"): i for i in range(101)}, "w3")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(names.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    parts = (
        "{% for p in messages[0].content %}{{ '<image>' if p.type == 'image' else p.text }} w5 {% endfor %}"
    )
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": parts}))
    tiles = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
    windows = {"patch_size": 4, "min_pixels": 64, "max_pixels": 4096}
    (folder / "preprocessor_config.json").write_text(json.dumps(windows if kind == "qwen2_5_vl" else tiles))
