"""Tiny random encoders and encoder-decoders, and inputs for them."""

import json

import tokenizers
import torch
import transformers

VOCAB = 101
ENCODERS = {
    "embed": [
        "BertModel", "RobertaForMaskedLM", "MPNetModel", "AlbertModel", "ModernBertModel", "Qwen3Model",
        "T5EncoderModel", "Dinov2Model",
    ],
    "classify": [
        "DistilBertForQuestionAnswering", "XLMRobertaForSequenceClassification",
        "ElectraForTokenClassification", "DebertaV2ForSequenceClassification", "ViTForImageClassification",
        "ResNetForImageClassification", "ConvNextForImageClassification", "SwinForImageClassification",
    ],
}  # fmt: skip
CTC = ["Wav2Vec2ForCTC"]
DUAL_ENCODERS = ["CLIPModel", "SiglipModel"]
SEQ2SEQ = [
    "T5ForConditionalGeneration", "BartForConditionalGeneration", "MarianMTModel",
    "M2M100ForConditionalGeneration", "WhisperForConditionalGeneration",
]  # fmt: skip
_BERT = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=40,
)
_TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
_VIT = dict(
    hidden_size=32,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=4,
    image_size=24,
    patch_size=8,
)
_SOUND = dict(
    _BERT,
    vocab_size=8,
    num_hidden_layers=1,
    conv_dim=(8, 8, 8),
    conv_kernel=(10, 8, 8),
    conv_stride=(5, 8, 8),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
)
_DUAL = dict(
    text_config=dict(_BERT, **_TOKENS, num_hidden_layers=1) | dict(eos_token_id=VOCAB - 1),
    vision_config=dict(_VIT, num_hidden_layers=1),
)
_T5 = dict(vocab_size=VOCAB, d_model=32, d_kv=8, d_ff=40, num_layers=2, num_heads=4, decoder_start_token_id=0)
_BART = dict(
    vocab_size=VOCAB,
    d_model=32,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=40,
    decoder_ffn_dim=40,
    decoder_start_token_id=2,
    **_TOKENS,
)
SETTINGS = {
    "distilbert": dict(
        vocab_size=VOCAB, dim=32, hidden_dim=40, n_layers=2, n_heads=4, max_position_embeddings=40
    ),
    "albert": dict(_BERT, embedding_size=16),
    "electra": dict(_BERT, embedding_size=16),
    "deberta-v2": dict(
        _BERT, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8, pooler_hidden_size=32
    ),
    "modernbert": dict(_BERT, **_TOKENS, local_attention=4, cls_token_id=1, sep_token_id=2),
    "qwen3": dict(_BERT, **_TOKENS, num_key_value_heads=2, head_dim=8),
    "vit": _VIT,
    "dinov2": _VIT,
    "resnet": dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
    "convnext": dict(hidden_sizes=[8, 16], depths=[1, 1], num_stages=2, image_size=24),
    "swin": dict(embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=3, image_size=24, patch_size=2),
    "wav2vec2": _SOUND,
    "clip": dict(_DUAL, projection_dim=16),
    "siglip": _DUAL,
    "t5": _T5,
    "whisper": dict(
        _BART, num_mel_bins=8, max_source_positions=10, max_target_positions=40, begin_suppress_tokens=None
    ),
    **{kind: dict(_BART, max_position_embeddings=40) for kind in ("bart", "marian", "m2m_100")},
}


def save_tiny(folder, name, noise=0.15, **changes):
    """Saves a model of the class `name` whose every weight matters, and returns it."""
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**SETTINGS.get(cls.config_class.model_type, _BERT) | changes)).eval()
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.add_(torch.randn_like(parameter) * noise)
        for key, buffer in model.named_buffers():
            if key.endswith(("running_mean", "running_var", "final_logits_bias")):
                buffer.add_(torch.rand_like(buffer) * noise)
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder):
    """Saves a tokenizer that reads `w5` as 5, and puts 1 before a text and 2 after it."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("w2", 2), ("w1", 1))
    tokenizer.add_special_tokens([tokenizers.AddedToken(f"w{i}", single_word=True) for i in range(3)])
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    special = {"pad_token": "w0", "cls_token": "w1", "sep_token": "w2"}
    settings = {"tokenizer_class": "TokenizersBackend", "model_input_names": inputs, **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_ctc_processor(folder):
    """Saves what a tiny CTC model needs to turn sound into text, and returns it."""
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "É"]
    (folder / "vocab.json").write_text(json.dumps({letter: i for i, letter in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    processor.save_pretrained(folder)
    return processor


def save_image_processor(folder):
    """Saves a processor that gives images of the size that the tiny models take, and returns it."""
    processor = transformers.ViTImageProcessorPil(size={"height": 24, "width": 24})
    processor.save_pretrained(folder)
    return processor


def tiny_inputs(model, batch, length=9):
    """What the model's tokenizer or processor might give. Every row but the first has padding."""
    config, generator = model.config, torch.Generator().manual_seed(batch * 100 + length)
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        return {"pixel_values": torch.randn(batch, 3, side, side, generator=generator)}
    if model.main_input_name == "input_features":
        shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": torch.randn(shape, generator=generator)}
    lengths = (length - 2 * torch.arange(batch)).clamp(min=1)
    mask = (torch.arange(length) < lengths[:, None]).long()
    ids = torch.randint(3, VOCAB, (batch, length), generator=generator)
    inputs = {"input_ids": ids.masked_fill(mask == 0, config.pad_token_id), "attention_mask": mask}
    if getattr(config, "type_vocab_size", 0):
        inputs["token_type_ids"] = torch.randint(config.type_vocab_size, ids.shape, generator=generator)
    return inputs


def assert_same_outputs(model, eager, inputs, tolerance=2e-4):
    """Every tensor that the eager model returns is in the compiled model's result too."""
    with torch.no_grad():
        expected = {name: value for name, value in eager(**inputs).items() if torch.is_tensor(value)}
    actual = model(**inputs)
    assert expected
    for name, value in expected.items():
        torch.testing.assert_close(actual[name].to(value), value, atol=tolerance, rtol=tolerance)


def eager_tokens(eager, inputs, count, **options):
    """What transformers' greedy search gives for each row, up to and with its end token."""
    generate = transformers.GenerationMixin.generate
    rows = generate(eager, **inputs, max_new_tokens=count, do_sample=False, num_beams=1, **options)[
        :, 1:
    ].tolist()
    end = options.get("eos_token_id", eager.generation_config.eos_token_id)
    return [row[: row.index(end) + 1] if end in row else row for row in rows]
