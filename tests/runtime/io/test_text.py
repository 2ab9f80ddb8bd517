import json

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from aotc.errors import InputMismatch, UsageError
from aotc.hf.auto_tokenizer import record_tokenizer
from aotc.hf.files import open_model
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.sampling.config import GenerationConfig
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support.tokenizer_records import with_record
from tests.support.toy_decoder import PLAIN, VOCAB, Toy, ToyRank

TEXTS = [
    "the river is n't long , it 's wide .",
    " two  spaces\nand a line",
    "naïve 河流 🌊 </s> after <|im_end|>",
]
MESSAGES = [
    {"role": "system", "content": "Be <b>brief</b> & naïve."},
    {"role": "user", "content": "Name three rivers."},
    {"role": "assistant", "content": "Nile", "tool_calls": None},
    {"role": "user", "content": "🌊?"},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
        {% continue %}
    {% endif %}
{{ message | tojson }}
{% endfor %}
{% if add_generation_prompt and tools is none %}the{% endif %}"""


def save_tokenizer(folder, kind, vocab_size=300):
    special = ["<s>", "</s>", "<unk>"]
    if kind == "bytes":
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size, special_tokens=special, initial_alphabet=alphabet
        )
    else:
        inner = tokenizers.Tokenizer(models.Unigram())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=vocab_size, special_tokens=special, unk_token="<unk>")
    inner.train_from_iterator(TEXTS[:2], trainer)
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    inner.enable_truncation(4)
    saved = PreTrainedTokenizerFast(
        tokenizer_object=inner,
        bos_token="<s>",
        eos_token="</s>",
        clean_up_tokenization_spaces=kind != "bytes",
    )
    saved.chat_template = TEMPLATE
    saved.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama", "eos_token_id": 1}')
    return str(folder)


def assert_equal_to_transformers(name):
    files, theirs = open_model(name), AutoTokenizer.from_pretrained(name)
    for given in (files, with_record(files, record_tokenizer(files))):
        assert_same_tokenizer(Tokenizer(given), theirs)


def assert_same_tokenizer(ours, theirs):
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids
        for stop in range(len(ids) + 1):
            expected = theirs.decode(ids[:stop], skip_special_tokens=True)
            assert ours.decode(ids[:stop]) == "".join(ours.decode_stream(ids[:stop])) == expected
    if theirs.chat_template:
        given = [{key: value for key, value in message.items() if value is not None} for message in MESSAGES]
        assert (
            ours.encode_chat(MESSAGES)
            == theirs.apply_chat_template(given, add_generation_prompt=True).input_ids
        )


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_text_and_chats_equal_those_of_transformers(tmp_path, kind):
    assert_equal_to_transformers(save_tokenizer(tmp_path, kind))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers_equal_those_of_transformers(name):
    assert_equal_to_transformers(name)


def test_a_special_token_that_only_the_config_names_is_one_token(tmp_path):
    name = save_tokenizer(tmp_path, "bytes")
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "pad_token": "<|im_end|>"}))
    assert_equal_to_transformers(name)


def test_special_tokens_in_a_text_are_split_if_the_config_says_so(tmp_path):
    name = save_tokenizer(tmp_path, "bytes")
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "split_special_tokens": True}))
    assert_equal_to_transformers(name)
    expected = AutoTokenizer.from_pretrained(name)("a </s> b", truncation=True, max_length=6).input_ids
    assert Tokenizer(open_model(name)).encode_truncated(["a </s> b"], 6)[0].ids == expected


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_stream_of_any_tokens_joins_to_their_text(tmp_path, kind):
    name = save_tokenizer(tmp_path, kind)
    ours, theirs = Tokenizer(open_model(name)), AutoTokenizer.from_pretrained(name)
    for ids in np.random.default_rng(0).integers(len(theirs), size=(300, 12)).tolist():
        assert "".join(ours.decode_stream(ids)) == theirs.decode(ids, skip_special_tokens=True)


def test_a_stream_yields_whole_characters_as_they_come(tmp_path):
    tokenizer = Tokenizer(open_model(save_tokenizer(tmp_path, "bytes")))
    assert list(tokenizer.decode_stream(tokenizer.encode("河🌊"))) == [" ", "河", "🌊"]


@pytest.mark.parametrize(
    ("template", "messages", "error", "says"),
    [
        (TEMPLATE, [{"role": "tool"}], InputMismatch, "no tools here"),
        (TEMPLATE, [{"content": "hi"}], InputMismatch, "no role"),
        (TEMPLATE, [{"role": "user", "content": "\ud800"}], InputMismatch, "Unicode"),
        ("{{ messages.__class__.__name__ }}", MESSAGES, InputMismatch, "unsafe"),
        ("{% if %}", MESSAGES, UsageError, "not valid"),
        ("", MESSAGES, UsageError, "no chat template"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused(tmp_path, template, messages, error, says):
    name = save_tokenizer(tmp_path, "bytes")
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(error, match=says):
        Tokenizer(open_model(name)).encode_chat(messages)


@pytest.mark.parametrize("filename", ["generation_config.json", "tokenizer_config.json"])
def test_settings_that_are_no_object_are_named(tmp_path, filename):
    files = open_model(save_tokenizer(tmp_path, "bytes"))
    (tmp_path / filename).write_text("[1]")
    with pytest.raises(UsageError, match=f"{filename} is not a JSON object"):
        GenerationConfig.read(files), Tokenizer(files)


def test_a_decoder_gives_text_for_text(tmp_path):
    toy = Toy([PLAIN])
    rank = ToyRank(toy)
    name = save_tokenizer(tmp_path, "pieces", VOCAB)
    rank.files = open_model(name)
    model, theirs = Decoder(rank), AutoTokenizer.from_pretrained(name)
    messages = [{"role": "user", "content": "the river"}]
    plain = theirs("the river").input_ids
    chat = theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
    plain, chat = (theirs.decode(toy.greedy(ids, 20, [1]), skip_special_tokens=True) for ids in (plain, chat))
    assert plain and chat
    assert model.generate(["the river", messages], 20) == [plain, chat]
    assert model.generate("the river", 20, chat=True) == "".join(model.stream(messages, 20)) == chat
