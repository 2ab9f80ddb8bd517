"""Tokenizers of every kind of class and file, from a build's record and without one, beside AutoTokenizer."""

import io
import json
import re
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from aotc import Error
from aotc.hf.auto_tokenizer import record_tokenizer
from aotc.hf.file_groups import TOKENIZER, VOCABULARIES
from aotc.hf.files import open_model
from aotc.hf.tokenizer_record import hold_tokenizer, read_record
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.io.text_stream import TextStream
from tests.support.hub import mock_hub, set_offline
from tests.support.tokenizer_records import with_record

TEXTS = ["The river , it 's wide .", " the<turn>the  river", "the <FILL_ME> river <|0.20|> Naïve 河"]
WORDS = ["the", "river", "it", "wide", ",", ".", "'", "s", "##s", "<", ">"]


def write(folder, name, contents):
    (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))


def words(folder):
    write(folder, "vocab.txt", "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))


def merges(folder):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the", "<|endoftext|>", "<|0.20|>"]
    write(folder, "vocab.json", {token: number for number, token in enumerate(tokens)})
    write(folder, "merges.txt", "#version: 0.2\nt h\nth e\n")


def pieces(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    for name in ("spiece.model", "sentencepiece.bpe.model"):
        (folder / name).write_bytes(model.getvalue())


def llama(folder):
    """A tokenizer.json whose spaces are handled as before transformers had `legacy`."""
    tokens = ["<unk>", "<s>", "</s>", "▁", *"therivws,.'", "th", "the", "▁the"]
    vocab = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(
        models.BPE(vocab, [("t", "h"), ("th", "e"), ("▁", "the")], unk_token="<unk>")
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_tokens([tokenizers.AddedToken("<turn>", normalized=False)])
    backend.save(str(folder / "tokenizer.json"))


# The model's type, what writes its vocabulary, its tokenizer_config.json, and whether a record can serve it.
KINDS = {
    "only vocab.txt": ("bert", words, None, True),
    "cased": ("bert", words, {"do_lower_case": False, "truncation_side": "left"}, True),
    "tidied": ("bert", words, {"clean_up_tokenization_spaces": True}, True),
    "only merges": ("gpt2", merges, None, True),
    "prefix space": ("gpt2", merges, {"add_prefix_space": True, "add_bos_token": True}, True),
    "only sentencepiece": ("t5", pieces, {"extra_ids": 2}, True),
    "source language": ("mbart", pieces, {"src_lang": "de_DE"}, True),
    "not legacy": ("llama", llama, {"tokenizer_class": "LlamaTokenizer", "legacy": False}, True),
    "legacy": ("llama", llama, {"tokenizer_class": "LlamaTokenizer", "legacy": True}, True),
    "no prefix": ("llama", llama, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}, True),
    "decodes in Python": (
        "whisper",
        merges,
        {"added_tokens_decoder": {"259": {"content": "<|0.20|>"}}},
        True,
    ),
    "encodes in Python": ("llama", llama, {"tokenizer_class": "CodeLlamaTokenizer"}, False),
    "all Python": ("esm", words, {"unk_token": "[UNK]"}, False),
    "no vocabulary": ("t5", lambda folder: None, {"tokenizer_class": "ByT5Tokenizer"}, False),
}


def save(folder, kind):
    model_type, vocabulary, settings, _ = KINDS[kind]
    write(folder, "config.json", {"model_type": model_type})
    vocabulary(folder)
    if settings:
        write(folder, "tokenizer_config.json", settings)
    return folder


def assert_same(ours, theirs):
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids
        expected = theirs.decode(ids, skip_special_tokens=True)
        assert ours.decode(ids) == "".join(ours.decode_stream(ids)) == expected
    for parts in (TEXTS[:1], TEXTS[:2]):
        expected = theirs(*parts, truncation=True, max_length=7)
        (encoded,) = ours.encode_truncated([tuple(parts) if parts[1:] else parts[0]], 7)
        assert encoded == (expected.input_ids, expected.get("token_type_ids"))


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_text_are_those_of_auto_tokenizer(tmp_path, kind):
    files = open_model(save(tmp_path, kind))
    recorded = with_record(files, record_tokenizer(files))
    assert (read_record(recorded) is not None) == KINDS[kind][3]
    for given in (files, recorded):
        assert_same(Tokenizer(given), AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("tokenizer_config.json", {"do_lower_case": False}),
        ("added_tokens.json", {"<turn>": 16}),
        ("vocab.txt", "[PAD]\n[UNK]\n[SEP]\n[CLS]\nriver"),
        ("config.json", {"model_type": "mpnet"}),
    ],
)
def test_a_record_serves_only_the_files_that_it_was_made_from(tmp_path, name, contents):
    record = record_tokenizer(open_model(save(tmp_path, "only vocab.txt")))
    before = AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids
    write(tmp_path, name, contents)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(TEXTS).input_ids != before
    assert_same(Tokenizer(with_record(open_model(tmp_path), record)), theirs)


@pytest.mark.parametrize("kind", ["only vocab.txt", "prefix space"])
def test_a_record_serves_a_fine_tune_that_saved_the_tokenizer_again(tmp_path, kind):
    record = record_tokenizer(open_model(save(tmp_path, kind)))
    AutoTokenizer.from_pretrained(tmp_path, local_files_only=True).save_pretrained(tmp_path / "tuned")
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "tuned")
    files = with_record(open_model(tmp_path / "tuned"), record)
    assert read_record(files) is not None
    assert_same(Tokenizer(files), AutoTokenizer.from_pretrained(tmp_path / "tuned"))


@pytest.mark.parametrize("kind", ["cased", "prefix space", "legacy"])
def test_files_with_a_bom_and_crlf_work_as_clean_ones(tmp_path, kind):
    theirs = AutoTokenizer.from_pretrained(save(tmp_path, kind))
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(Tokenizer(open_model(tmp_path)), theirs)


def test_files_that_are_held_outlive_their_folder(tmp_path):
    theirs, files = AutoTokenizer.from_pretrained(save(tmp_path, "all Python")), open_model(tmp_path)
    files.hold(["config.json", *hold_tokenizer(files)])
    for path in tmp_path.iterdir():
        path.unlink()
    assert_same(Tokenizer(files), theirs)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("README.md", "", "has no tokenizer"),
        ("tokenizer_config.json", {"do_lower_case": True}, "has no vocab.txt"),
        ("tokenizer.json", '{\n"model" 1}', r"tokenizer\.json, line 2"),
        ("tokenizer.json", {"model": 1}, "transformers cannot make the tokenizer"),
    ],
)
def test_a_tokenizer_that_is_absent_or_broken_is_named_and_stops_no_build(tmp_path, name, contents, cause):
    write(tmp_path, "config.json", {"model_type": "bert"})
    write(tmp_path, name, contents)
    assert record_tokenizer(open_model(tmp_path)) is None
    with pytest.raises(Error, match=cause):
        Tokenizer(open_model(tmp_path))


def test_a_tokenizer_that_is_the_models_own_code_is_not_run(tmp_path):
    write(tmp_path, "config.json", {"model_type": "homemade"})
    write(tmp_path, "tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["mine.Mine", None]}})
    write(tmp_path, "mine.py", "raise SystemExit")
    with pytest.raises(Error, match="never runs"):
        Tokenizer(open_model(tmp_path, trusted=True))


def test_a_repository_that_auto_tokenizer_knows_by_name_is_treated_as_it_treats_it(tmp_path, monkeypatch):
    auto = transformers.models.auto.tokenization_auto
    if not hasattr(auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND"):
        pytest.skip("this transformers knows no repository by name")
    monkeypatch.setattr(auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", ["org/special-*"])
    record = record_tokenizer(open_model(save(tmp_path, "not legacy")))
    repos = {"org/Special-1": {path.name: path.read_bytes() for path in tmp_path.iterdir()}}
    expected = transformers.TokenizersBackend.from_pretrained(tmp_path)(TEXTS[1]).input_ids
    assert expected != AutoTokenizer.from_pretrained(tmp_path)(TEXTS[1]).input_ids
    with mock_hub(repos, tmp_path / "hub", monkeypatch):
        files = with_record(open_model("org/Special-1"), record)
        assert Tokenizer(files).encode(TEXTS[1]) == expected


def test_a_vocabulary_that_was_never_fetched_is_not_taken_for_none(tmp_path, monkeypatch):
    repos = {"org/gpt": {path.name: path.read_bytes() for path in save(tmp_path, "only merges").iterdir()}}
    with mock_hub(repos, tmp_path / "hub", monkeypatch) as hub:
        hub.lists = True
        for fetched, lacking in [(TOKENIZER, "vocab.json"), (["vocab.json"], "merges.txt")]:
            set_offline(monkeypatch, False)
            open_model("org/gpt").hold(["config.json", *fetched])
            set_offline(monkeypatch)
            with pytest.raises(Error, match=f"lacks {lacking}"):
                Tokenizer(open_model("org/gpt"))


def test_a_vocabulary_with_no_unknown_token_serves_the_words_that_it_has(tmp_path):
    write(tmp_path, "config.json", {"model_type": "llama"})
    backend = tokenizers.Tokenizer(models.WordLevel({"the": 0, "river": 1}, "absent"))
    transformers.TokenizersBackend(tokenizer_object=backend).save_pretrained(tmp_path)
    tokenizer = Tokenizer(open_model(tmp_path))
    assert tokenizer.encode("river") == [1]
    with pytest.raises(Error, match="refused this text"):
        tokenizer.encode("sea")


def test_reasoning_reaches_a_template_under_the_name_that_it_reads(tmp_path):
    template = "{{ messages[0].thinking }} {{ messages[0].reasoning_content }}"
    write(save(tmp_path, "only merges"), "chat_template.jinja", template)
    messages = [{"role": "assistant", "content": "the", "reasoning": "river"}]
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("river river", add_special_tokens=False)
    assert Tokenizer(open_model(tmp_path)).encode_chat(messages) == expected


def test_every_file_that_a_tokenizer_class_names_is_among_those_that_a_load_reads():
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = [
        table for path in sources for table in re.findall(r"VOCAB_FILES_NAMES = \{[^}]*", path.read_text())
    ]
    named = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    assert "vocab.txt" in named and named <= {*TOKENIZER, *VOCABULARIES}


@pytest.mark.parametrize("byte", [b"", b"\xff"], ids=["no text", "no character"])
def test_a_stream_decodes_each_token_a_bounded_number_of_times(byte):
    table, decoded = [byte, b"a"], []

    def decode(ids):
        decoded.append(len(ids))
        return b"".join(table[token] for token in ids).decode(errors="replace")

    ids = [*[0] * 3000, *[1] * 1000]
    parts = list(TextStream(decode, ("\ufffd",)).follow(ids))
    assert sum(decoded) < 30 * len(ids)
    assert "".join(parts) == decode(ids) and parts[-500:] == ["a"] * 500
