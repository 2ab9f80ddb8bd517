"""The entities of a token classifier and the spans of a question-answering model, against transformers."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
import transformers

import aotc
from tests.support.bundles import aotc_command
from tests.support.encoders import save_tiny, save_tokenizer
from tests.support.processes import run_without_compiler

pytestmark = pytest.mark.filterwarnings("error::aotc.FallbackWarning")
LETTERS = "abcdeéü"
SHORT = "Éa 🌊 abé,cd\nüb  北京 e"
WORDS = random.Random(0)
LONG = " ".join("".join(WORDS.choices(LETTERS, k=WORDS.randint(1, 3))) for _ in range(50))


def built(folder, name, **settings):
    eager = save_tiny(folder, name, noise=0.05, num_hidden_layers=1, **settings)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", *LETTERS, *[f"##{each}" for each in LETTERS]]
    vocab = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.BertTokenizer(vocab=vocab, do_lower_case=False, model_max_length=40)
    tokenizer.save_pretrained(folder)
    aotc.build(folder, level=0, cache_dir=folder / "cache")
    return SimpleNamespace(
        model=aotc.load(folder, cache_dir=folder / "cache"),
        eager=eager,
        tokenizer=tokenizer,
        folder=folder,
        flags=("--model", folder, "--cache-dir", folder / "cache"),
    )


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    return built(tmp_path_factory.mktemp("tagger"), "BertForTokenClassification", id2label=labels)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return built(tmp_path_factory.mktemp("reader"), "BertForQuestionAnswering")


def pipeline_entities(eager, tokenizer, text, strategy):
    pipeline = transformers.pipeline("token-classification", eager, tokenizer=tokenizer, device="cpu")
    found = pipeline(text, aggregation_strategy=strategy, stride=20)
    assert found
    return [
        {
            "word": text[each["start"] : each["end"]],
            "label": each["entity_group"],
            "score": pytest.approx(each["score"], abs=1e-4),
            "start": each["start"],
            "end": each["end"],
        }
        for each in found
    ]


def eager_answer(reader, question, context, longest=15):
    """Tries every span of every window that the tokenizer makes."""
    options = dict(truncation="only_second", stride=20, return_overflowing_tokens=True)
    whole, spans = reader.tokenizer(context), []
    for window in reader.tokenizer(question, context, **options).encodings:
        with torch.no_grad():
            output = reader.eager(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        places = [0, *[place for place, part in enumerate(window.sequence_ids) if part == 1]]
        starts, ends = (logits[0, places].softmax(0).tolist() for logits in output[:2])
        words = [window.word_ids[place] for place in places]
        spans += [
            (starts[i] * ends[j], words[i], words[j])
            for i in range(1, len(places))
            for j in range(i, min(i + longest, len(places)))
        ]
    score, first, last = max(spans)
    start, end = whole.word_to_chars(first).start, whole.word_to_chars(last).end
    return {"answer": context[start:end], "score": pytest.approx(score, rel=1e-3), "start": start, "end": end}


@pytest.mark.parametrize("strategy", ["simple", "first", "average", "max"])
def test_entities_are_those_of_the_pipeline_for_texts_of_any_length(tagger, strategy):
    expected = [pipeline_entities(tagger.eager, tagger.tokenizer, text, strategy) for text in (SHORT, LONG)]
    assert tagger.model.entities([SHORT, LONG], aggregation_strategy=strategy) == expected


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words", "ignore:the bundle has no record")
def test_words_end_at_spaces_if_the_tokenizer_does_not_mark_them(tagger, tmp_path):
    tagger.eager.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    model = aotc.load(tmp_path, cache_dir=tagger.folder / "cache")
    text = " ".join(f"w{number}-w{number + 1} w{number + 2}" for number in range(3, 99, 3))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, model_max_length=40)
    assert model.entities(text) == pipeline_entities(tagger.eager, tokenizer, text, "simple")
    expected = pipeline_entities(tagger.eager, tokenizer, text, "first")
    assert model.entities(text, aggregation_strategy="first") == expected


@pytest.mark.parametrize("context", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("longest", [1, 15])
def test_the_answer_is_the_best_span_of_any_window(reader, context, longest):
    expected = eager_answer(reader, "ab c", context, longest)
    assert reader.model.answer("ab c", context, max_answer_len=longest) == expected


def test_an_answer_may_be_empty_if_the_model_points_at_the_first_token(reader):
    weights = {name: tensor.clone() for name, tensor in reader.eager.state_dict().items()}
    with torch.no_grad():
        hidden = reader.eager.bert(**reader.tokenizer("a", "b c", return_tensors="pt"))[0][0]
    weights["qa_outputs.weight"][:] = 20 * hidden.pinverse()[:, 0]
    model = aotc.load(reader.folder, cache_dir=reader.folder / "cache", weights=weights)
    assert model.answer("a", "b c")["answer"]
    nothing = {"answer": "", "score": pytest.approx(1, abs=1e-3), "start": 0, "end": 0}
    assert model.answer("a", "b c", handle_impossible_answer=True) == nothing


def test_the_commands_print_and_verify_both(tagger, reader):
    entities = pipeline_entities(tagger.eager, tagger.tokenizer, SHORT, "first")
    result = aotc_command("run", *tagger.flags, "--prompt", SHORT, "--json")
    assert json.loads(result.stdout) == {"entities": entities}
    assert len(aotc_command("run", *tagger.flags, "--prompt", SHORT).stdout.splitlines()) == len(entities)
    result = aotc_command("run", *reader.flags, "--prompt", "ab", "--context", LONG, "--json")
    assert json.loads(result.stdout) == eager_answer(reader, "ab", LONG)
    assert "needs --context" in aotc_command("run", *reader.flags, "--prompt", "ab").stderr
    assert (
        "not take --context" in aotc_command("run", *tagger.flags, "--prompt", "a", "--context", "b").stderr
    )
    for each in (tagger, reader):
        result = aotc_command("verify", "--against-eager", *each.flags)
        assert result.exit_code == 0, result.output


def test_neither_imports_transformers(tagger, reader):
    code = """
        tagger, reader = (aotc.load(folder, cache_dir=folder + "/cache") for folder in given["folders"])
        result = [tagger.entities(given["text"]), reader.answer("ab", given["text"])]
    """
    given = {"folders": [str(tagger.folder), str(reader.folder)], "text": SHORT}
    assert run_without_compiler(code, given) == [
        pipeline_entities(tagger.eager, tagger.tokenizer, SHORT, "first"),
        eager_answer(reader, "ab", SHORT),
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda tagger, _: tagger.entities(" \n"), "the text is empty"),
        (lambda tagger, _: tagger.entities([]), "list of inputs is empty"),
        (lambda tagger, _: tagger.entities([[5, 6]]), "not a string"),
        (lambda tagger, _: tagger.entities("a", aggregation_strategy="best"), "no aggregation_strategy"),
        (lambda tagger, _: tagger.answer("a", "b"), "no head that finds answers"),
        (lambda tagger, _: tagger.classify("a"), "classifies each token"),
        (lambda _, reader: reader.answer("", "b"), "the question is empty"),
        (lambda _, reader: reader.answer("a", ""), "the context is empty"),
        (lambda _, reader: reader.answer("a " * 30, LONG), "the question has 30 tokens"),
        (lambda _, reader: reader.answer("a", "b", max_answer_len=0), "max_answer_len"),
        (lambda _, reader: reader.entities("a"), "no head that labels tokens"),
    ],
)
def test_bad_input_is_an_error_that_names_the_cause(tagger, reader, call, cause):
    with pytest.raises(aotc.Error, match=cause):
        call(tagger.model, reader.model)
