"""Models that sentence-transformers saved, in today's layout and in older ones, beside that library."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import aotc
from tests.support.encoders import save_tiny, save_tokenizer

TEXTS = ["w5 W9 ", " w7 w8 w9 w10 w11 w12 w13", "w3"]
PAIRS = [("w5 w9", "w7 w8 w9 w10 w11 w12"), ("w3", "W4")]
MODEL, TRANSFORMER, POOLING = (
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)
PROMPTS = {"prompts": {"query": "w20 w21 ", "passage": "w22 "}, "default_prompt_name": "query"}


def built(root, name, **config):
    save_tiny(root / "plain", name, **config)
    save_tokenizer(root / "plain")
    aotc.build(root / "plain", level=0, cache_dir=root / "cache")
    return root


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return built(tmp_path_factory.mktemp("embedder"), "BertModel")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return built(tmp_path_factory.mktemp("reranker"), "BertForSequenceClassification", num_labels=1)


def save(root, folder, mode="mean", after=(), include_prompt=True, **options):
    steps = [modules.Transformer(str(root / "plain")), modules.Pooling(32, mode, include_prompt), *after]
    SentenceTransformer(modules=steps, device="cpu", **options).save(str(folder), create_model_card=False)


def edit(folder, name, changes):
    """Adds settings to a file. None takes the file away, and a list takes its place."""
    path = folder / name
    if changes is None:
        path.unlink()
        return
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(changes if isinstance(changes, list) else before | changes))


def assert_same_vectors(root, folder, inputs=TEXTS, **options):
    theirs = SentenceTransformer(str(folder), device="cpu").encode(inputs, convert_to_tensor=True, **options)
    ours = aotc.load(folder, cache_dir=root / "cache").embed(inputs, **options)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_each_kind_of_prompt(embedder, tmp_path, include_prompt):
    save(embedder, tmp_path, modules.Pooling.POOLING_MODES[::-1], include_prompt=include_prompt, **PROMPTS)
    for options in ({}, {"prompt_name": "passage"}, {"prompt_name": "document"}, {"prompt": "w30 w31 w32 "}):
        assert_same_vectors(embedder, tmp_path, **options)


def test_a_prompt_is_left_out_whole_where_no_token_closes_a_text(embedder, tmp_path):
    save(embedder, tmp_path, include_prompt=False, **PROMPTS)
    edit(tmp_path, "tokenizer.json", {"post_processor": None})
    assert_same_vectors(embedder, tmp_path)


def test_the_modules_after_pooling_and_truncate_dim(embedder, tmp_path):
    torch.manual_seed(0)
    norm = modules.LayerNorm(8)
    torch.nn.init.normal_(norm.norm.weight), torch.nn.init.normal_(norm.norm.bias)
    after = [
        modules.Dense(32, 32, use_residual=True),
        modules.Dropout(0.5),
        modules.Dense(32, 8, bias=False, activation_function=torch.nn.SiLU(), use_residual=True),
        norm,
        modules.Normalize(),
    ]
    save(embedder, tmp_path, after=after, truncate_dim=5)
    assert_same_vectors(embedder, tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {TRANSFORMER: {"max_seq_length": 5, "do_lower_case": True}},
        {TRANSFORMER: {"max_seq_length": 7, "tokenizer_args": {"model_max_length": 4}, "model_args": {}}},
        {TRANSFORMER: None, MODEL: None, "sentence_roberta_config.json": {"max_seq_length": 4}},
        {"tokenizer_config.json": {"model_max_length": 5, "truncation_side": "left"}},
        {"modules.json": None, TRANSFORMER: {"max_seq_length": 4}, MODEL: PROMPTS},
    ],
    ids=["lower case", "tokenizer_args", "named for roberta", "the tokenizer's limit", "no modules.json"],
)
def test_lengths_and_case_in_each_layout(embedder, tmp_path, files):
    save(embedder, tmp_path)
    for name, changes in files.items():
        edit(tmp_path, name, changes)
    assert_same_vectors(embedder, tmp_path)


def test_spaces_around_a_text_count(embedder, tmp_path):
    save(embedder, tmp_path)
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "Isolated", "invert": False}
    edit(tmp_path, "tokenizer.json", {"pre_tokenizer": split})
    assert_same_vectors(embedder, tmp_path)


def listed(*kinds, first=""):
    paths = [first, "1_Pooling", "2_Dense"]
    names = [kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in kinds]
    return [{"type": name, "path": path} for name, path in zip(names, paths, strict=False)]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("modules.json", listed("custom_st.Transformer", "Pooling"), "custom_st.Transformer"),
        ("modules.json", listed("Transformer", "WeightedLayerPooling"), "WeightedLayerPooling"),
        ("modules.json", listed("Transformer", "Dense", "Pooling"), "module 1 .* Dense"),
        ("modules.json", listed("Transformer"), "no Pooling"),
        ("modules.json", listed("Transformer", "Pooling", first="0_BERT"), "0_BERT"),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"default_prompt_name": "title"}, "title"),
        (MODEL, {"truncate_dim": "8"}, "truncate_dim"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TRANSFORMER, {"modality_config": {"message": {"method": "forward"}}}, "message"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 4}}}, "processing_kwargs"),
        (TRANSFORMER, {"config_args": {"is_decoder": False}}, "is_decoder"),
        (TRANSFORMER, {"query_length": 4}, "query_length"),
        (POOLING, {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "mine.Tanh"),
        ("2_Dense/model.safetensors", None, "model.safetensors"),
    ],
)
def test_any_other_setting_is_refused_by_name_and_the_model_still_runs(
    embedder, tmp_path, name, changes, cause
):
    save(embedder, tmp_path, after=[modules.Dense(32, 4)])
    edit(tmp_path, name, changes)
    model = aotc.load(tmp_path, cache_dir=embedder / "cache")
    with pytest.raises(aotc.Error, match=cause):
        model.embed(TEXTS)
    assert model([[1, 5, 2]]).last_hidden_state.shape == (1, 3, 32)


def test_a_prompt_that_the_model_lacks_is_named(embedder, tmp_path):
    save(embedder, tmp_path, **PROMPTS)
    with pytest.raises(aotc.InputMismatch, match=r"(?s)'title'.*passage"):
        aotc.load(tmp_path, cache_dir=embedder / "cache").embed(TEXTS, prompt_name="title")


def test_a_model_whose_transformer_is_in_a_subfolder_says_how_to_move_it(tmp_path):
    edit(tmp_path, "modules.json", listed("Transformer", "Pooling", first="0_BERT"))
    with pytest.raises(aotc.Error, match=r"(?s)no transformer at the top.*save_pretrained"):
        aotc.build(tmp_path, level=0)


def test_images_are_pooled_as_the_modules_say(tmp_path):
    save_tiny(tmp_path / "plain", "ViTModel")
    side = transformers.AutoConfig.from_pretrained(tmp_path / "plain").image_size
    transformers.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained(
        tmp_path / "plain"
    )
    save(tmp_path, tmp_path / "model", "max", [modules.Normalize()])
    aotc.build(tmp_path / "model", level=0, cache_dir=tmp_path / "cache")
    assert_same_vectors(tmp_path, tmp_path / "model", [Image.radial_gradient("L").convert("RGB")])


def assert_same_scores(model, folder):
    scores = [model.rank_labels(row)[0]["score"] for row in model.classify(PAIRS)]
    assert scores == pytest.approx(CrossEncoder(str(folder), device="cpu").predict(PAIRS).tolist(), abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"activation_fn": torch.nn.Tanh(), "max_length": 8, **PROMPTS}])
def test_a_cross_encoder_scores_as_it_was_saved(reranker, tmp_path, options):
    CrossEncoder(str(reranker / "plain"), device="cpu", **options).save(
        str(tmp_path), create_model_card=False
    )
    assert_same_scores(
        aotc.load(reranker / "plain", cache_dir=reranker / "cache", weights=tmp_path), tmp_path
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
    ],
)
def test_an_older_cross_encoder_has_its_activation_in_its_config(reranker, tmp_path, changes):
    folder = shutil.copytree(reranker / "plain", tmp_path / "model")
    edit(folder, "config.json", changes)
    assert_same_scores(aotc.load(reranker / "plain", cache_dir=reranker / "cache", weights=folder), folder)
