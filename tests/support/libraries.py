"""Tiny objects of real libraries, each with calls to record and other calls to serve."""

import importlib
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import aotc
from tests.support import encoders

# Where scripts/test puts timm and torchvision. On the path, torchvision would change what transformers does.
APART = Path(sys.prefix) / "apart"
_ONE_LAYER = dict(num_hidden_layers=1)
_GREEDY = dict(do_sample=False, output_logits=True, return_dict_in_generate=True)


@dataclass(frozen=True)
class Case:
    """`make` takes the folder that `save_models` filled. `others` makes so many compiled `calls`."""

    make: Callable
    recorded: Callable
    others: Callable
    calls: int
    level: int = 0


def save_models(folder):
    for name in ("BertModel", "BertForSequenceClassification"):
        labels = dict(num_labels=1) if name != "BertModel" else {}
        encoders.save_tiny(folder / name, name, **_ONE_LAYER, **labels)
        encoders.save_tokenizer(folder / name)
    encoders.save_tiny(folder / "sentiment", "DistilBertForSequenceClassification", n_layers=1)
    encoders.save_tokenizer(folder / "sentiment")
    encoders.save_tiny(folder / "vit", "ViTForImageClassification", **_ONE_LAYER)
    encoders.save_image_processor(folder / "vit")
    encoders.save_tiny(folder / "clip", "CLIPModel")
    _stable_diffusion(folder).save_pretrained(folder / "diffusion")


def text(length):
    return " ".join(f"w{3 + 7 * (length + i) % 90}" for i in range(length))


def rand(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def ids(*shape):
    return torch.randint(3, 90, shape, generator=torch.Generator().manual_seed(sum(shape)))


def image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (30, 20 + seed, 3), np.uint8))


def _sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder / "BertModel"), device="cpu")


def _cross_encoder(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder / "BertForSequenceClassification"), device="cpu")


def _pipeline(task, name):
    return lambda folder: transformers.pipeline(task, str(folder / name), device="cpu")


def _llama(_):
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.2, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval()


def _trocr(_):
    encoder = transformers.ViTConfig(**encoders.SETTINGS["vit"] | _ONE_LAYER)
    decoder = transformers.TrOCRConfig(
        vocab_size=96, d_model=32, decoder_layers=1, decoder_attention_heads=4, decoder_ffn_dim=40,
        max_position_embeddings=40, init_std=0.2, eos_token_id=None,
    )  # fmt: skip
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = transformers.VisionEncoderDecoderModel(config).eval()
    model.generation_config.update(decoder_start_token_id=2, pad_token_id=1, eos_token_id=None)
    return model


def _generate(model, inputs, tokens):
    result = model.generate(inputs, max_new_tokens=tokens, **_GREEDY)
    return result.sequences, result.logits


def _unet(_):
    import diffusers

    return diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D",), up_block_types=("UpBlock2D",), mid_block_type=None,
        cross_attention_dim=32,
    ).eval()  # fmt: skip


def _vae(_):
    import diffusers

    return diffusers.AutoencoderKL(
        block_out_channels=(8,), norm_num_groups=2, mid_block_add_attention=False, sample_size=8
    ).eval()


def _stable_diffusion(folder):
    import diffusers

    settings = encoders.SETTINGS["clip"]["text_config"] | dict(eos_token_id=2)
    return diffusers.StableDiffusionPipeline(
        vae=_vae(folder),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**settings)).eval(),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "BertModel", model_max_length=12),
        unet=_unet(folder),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _pretrained_pipeline(folder):
    import diffusers

    return diffusers.DiffusionPipeline.from_pretrained(folder / "diffusion")


def _draw(pipe, prompt, steps, **options):
    generator = torch.Generator().manual_seed(steps)
    return pipe(prompt, num_inference_steps=steps, generator=generator, output_type="pt", **options).images


def import_timm():
    """Imports timm, even beside a build of torch that cannot load torchvision's native operators."""
    sys.path.append(str(APART))
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        # Its import needs these two to be declared. timm's models call neither.
        for name in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{name}", "(Tensor dets, Tensor scores, float overlap) -> Tensor"
            )
    return importlib.import_module("timm")


def _timm(name, **options):
    return lambda _: import_timm().create_model(name, num_classes=5, **options).eval()


# Two of these record the manual's calls, so that its examples find their bundles built.
CASES = {
    "SentenceTransformer": Case(
        _sentence_transformer,
        lambda model: model.encode(["A short text.", "A longer text, so that the batch is padded."]),
        lambda model: [
            model.encode(text(4)),
            model.encode([text(5), text(5)]),
            model.encode([text(n) for n in (1, 9, 2, 14, 7)], batch_size=3, normalize_embeddings=True),
        ],
        calls=4,
    ),
    "CrossEncoder": Case(
        _cross_encoder,
        lambda model: model.predict([(text(2), text(5)), (text(2), text(3))]),
        lambda model: [
            model.predict([(text(4), text(9))]),
            model.rank(text(3), [text(1), text(12), text(4)]),
        ],
        calls=2,
    ),
    "text pipeline": Case(
        _pipeline("text-classification", "sentiment"),
        lambda pipe: pipe(text(4)),
        lambda pipe: [pipe(text(9)), pipe([text(2), text(11), text(5)], batch_size=3)],
        calls=2,
    ),
    "image pipeline": Case(
        _pipeline("image-classification", "vit"),
        lambda pipe: pipe(image(0)),
        lambda pipe: [pipe(image(1)), pipe([image(2), image(3), image(4)], batch_size=2)],
        calls=3,
    ),
    "CLIP": Case(
        lambda folder: transformers.CLIPModel.from_pretrained(folder / "clip"),
        lambda model: (model.get_image_features(rand(2, 3, 24, 24)), model.get_text_features(ids(2, 5))),
        lambda model: [
            model.get_image_features(rand(3, 3, 24, 24)).pooler_output,
            model.get_image_features(pixel_values=rand(1, 3, 24, 24)).pooler_output,
            model.get_text_features(ids(4, 9)).pooler_output,
        ],
        calls=6,
    ),
    "Llama": Case(
        _llama,
        lambda model: _generate(model, ids(1, 5), 3),
        lambda model: [_generate(model, ids(1, 9), 8), _generate(model, ids(3, 4), 8)],
        calls=16 * 6,  # For each token: the embedding, the rotation, two layers, the norm and the head.
    ),
    "TrOCR": Case(
        _trocr,
        lambda model: _generate(model, rand(1, 3, 24, 24), 3),
        lambda model: [_generate(model, rand(1, 3, 24, 24) / 2, 9), _generate(model, rand(2, 3, 24, 24), 6)],
        calls=83,
    ),
    "VAE": Case(
        _vae,
        lambda vae: (vae.encode(rand(2, 3, 8, 8)), vae.decode(rand(2, 4, 8, 8))),
        lambda vae: [vae.encode(rand(1, 3, 12, 6)).latent_dist.mean, vae.decode(rand(3, 4, 6, 10)).sample],
        calls=4,
    ),
    "UNet": Case(
        _unet,
        lambda unet: unet(rand(2, 4, 8, 8), 10, rand(2, 5, 32)),
        lambda unet: [
            unet(rand(2, 4, 8, 8), 999, rand(2, 5, 32)).sample,
            unet(rand(1, 4, 8, 8), 12.5, rand(1, 7, 32)).sample,
            unet(rand(3, 4, 6, 10), 3, encoder_hidden_states=rand(3, 5, 32), return_dict=False),
        ],
        calls=3,
    ),
    "Stable Diffusion": Case(
        _pretrained_pipeline,
        lambda pipe: pipe("a lighthouse", num_inference_steps=2),
        lambda pipe: [
            _draw(pipe, [text(5), text(1)], 4, guidance_scale=3.0, negative_prompt=[text(2)] * 2),
            _draw(pipe, text(8), 3, guidance_scale=1.0, height=16, width=8),
        ],
        calls=14,
    ),
}
TIMM_CASES = {
    "timm's ResNet": Case(
        _timm("test_resnet"),
        lambda model: model(rand(2, 3, 64, 64)),
        lambda model: [model(rand(1, 3, 64, 64)), model(rand(3, 3, 96, 80))],
        calls=2,
    ),
    "timm's ViT": Case(
        _timm("test_vit", depth=1, img_size=32),
        lambda model: model.forward_features(rand(2, 3, 32, 32)),
        lambda model: [model.forward_features(rand(n, 3, 32, 32)) for n in (1, 5)],
        level=1,
        calls=6,
    ),
}


def record(name, folder):
    case, thing = _made(name, folder)
    with torch.no_grad(), aotc.record(thing, cache_dir=folder / "cache" / name, level=case.level):
        case.recorded(thing)


def serve(name, folder):
    """Compares the other calls with those of an eager twin, and gives the stats."""
    (case, eager), (_, thing) = _made(name, folder), _made(name, folder)
    aotc.attach(thing, cache_dir=folder / "cache" / name)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", aotc.FallbackWarning)
        assert_same(case.others(thing), case.others(eager))
    return aotc.stats(thing)


def each(step, names, folder):
    """What `step` gives for each case, or its traceback, so that one process can serve several tests."""
    results = {}
    for name in names:
        try:
            results[name] = step(name, Path(folder))
        except Exception:
            results[name] = traceback.format_exc()
    return results


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, str):
        assert got == wanted
    else:
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def _made(name, folder):
    case = (CASES | TIMM_CASES)[name]
    torch.manual_seed(0)
    return case, case.make(folder)
