"""The routes of the other families, through OpenAI's own client, judged by transformers."""

import base64
import io
import json
from functools import partial

import numpy as np
import openai
import pytest
import soundfile
import tokenizers
import torch
import transformers
from PIL import Image

import aotc
from aotc.server import limits
from tests.support import encoders, vision_language
from tests.support.servers import TEMPLATE, eager_answer, save_chat_model, serving_here

TEXTS = ["w5 w9 w77 w3 w4", "w7", "w31 w8"]


def built(folder):
    aotc.build(folder, level=0)
    return serving_here(aotc.load(folder))


def data_url(image, form="PNG"):
    file = io.BytesIO()
    image.save(file, form)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def recording(seconds, rate=16000, form="WAV"):
    samples, file = np.random.default_rng(0).uniform(-0.5, 0.5, int(seconds * rate)), io.BytesIO()
    soundfile.write(file, samples, rate, format=form)
    return file.getvalue(), soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0]


@torch.no_grad()
def test_embeddings_of_text_and_of_ids_are_eagers(tmp_path):
    eager = encoders.save_tiny(tmp_path, "BertModel")
    encoders.save_tokenizer(tmp_path)
    texts = TEXTS * 12
    rows = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts)["input_ids"]
    expected = torch.cat([eager(torch.tensor([row])).last_hidden_state.mean(1) for row in rows])
    with built(tmp_path) as server, server.client() as client:
        # Unless it is told a format, the client asks for base64.
        for given, options in [(texts, {}), (rows, {"encoding_format": "float", "dimensions": 32})]:
            answer = client.embeddings.create(model="tiny", input=given, **options)
            vectors = torch.tensor([each.embedding for each in answer.data])
            torch.testing.assert_close(vectors, expected, atol=2e-4, rtol=0)
            assert answer.usage.prompt_tokens == sum(map(len, rows))
        for changes in ({"dimensions": 8}, {"input": [5] * 41}, {"input": ["w5"] * (limits.INPUTS + 1)}):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(**{"model": "tiny", "input": "w5"} | changes)
        with pytest.raises(openai.BadRequestError, match="another tokenizer"):
            client.embeddings.create(model="tiny", input=[[5, 9]])


@torch.no_grad()
def test_documents_are_ranked_by_eagers_scores(tmp_path):
    eager = encoders.save_tiny(tmp_path, "BertForSequenceClassification", num_labels=1)
    encoders.save_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    pairs = tokenizer(["w4 w6"] * 3, TEXTS, padding=True, return_tensors="pt")
    scores, order = eager(**pairs).logits[:, 0].sigmoid().topk(2)
    with built(tmp_path) as server:
        documents = [*TEXTS[:2], {"text": TEXTS[2]}]
        answer = json.loads(
            server.fetch("/v1/rerank", {"query": "w4 w6", "documents": documents, "top_n": 2})[1]
        )
    assert [(each["index"], each["document"]["text"]) for each in answer["results"]] == [
        (at, TEXTS[at]) for at in order.tolist()
    ]
    assert [each["relevance_score"] for each in answer["results"]] == pytest.approx(scores.tolist(), abs=1e-4)
    assert answer["usage"]["total_tokens"] == pairs["attention_mask"].sum()


def test_reasoning_comes_apart_from_the_answer(tmp_path):
    eager, tokenizer = save_chat_model(tmp_path)
    thinking = "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
    tokenizer.chat_template = TEMPLATE.replace("{{ opening }}", thinking)
    tokenizer.save_pretrained(tmp_path)
    call = dict(model="tiny", messages=[{"role": "user", "content": "Why?"}], max_tokens=8, temperature=0)

    def expected(thinks):
        prompt = tokenizer.apply_chat_template(
            call["messages"], add_generation_prompt=True, enable_thinking=thinks
        )
        return tokenizer.decode(eager_answer(eager, prompt["input_ids"], 8), skip_special_tokens=True).strip()

    with built(tmp_path) as server, server.client() as client:
        create = client.chat.completions.create
        message = create(**call, reasoning_effort="low").choices[0].message
        assert (message.content, message.reasoning_content.strip()) == ("", expected(True))
        deltas = [
            each.choices[0].delta.to_dict() for each in create(**call, reasoning_effort="low", stream=True)
        ]
        assert "".join(each.get("reasoning", "") for each in deltas) == message.reasoning
        assert create(**call, reasoning_effort="none").choices[0].message.content.strip() == expected(False)


def test_an_encoder_decoder_completes_text(tmp_path):
    eager = encoders.save_tiny(tmp_path, "T5ForConditionalGeneration")
    encoders.save_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer(TEXTS, padding=True, return_token_type_ids=False, return_tensors="pt")
    expected = tokenizer.batch_decode(encoders.eager_tokens(eager, inputs, 6), skip_special_tokens=True)
    with built(tmp_path) as server, server.client() as client:
        answer = client.completions.create(model="tiny", prompt=TEXTS, max_tokens=6, temperature=0)
        past = limits.UNSTATED_LENGTH + 1
        for changes in ({"prompt": "w5 " * past}, {"prompt": [5] * past}, {"max_tokens": past}):
            with pytest.raises(openai.BadRequestError, match="the limit is 4,096"):
                client.completions.create(**{"model": "tiny", "prompt": "w5"} | changes)
    assert [each.text for each in answer.choices] == expected
    assert answer.usage.prompt_tokens == inputs["attention_mask"].sum()


def test_a_completion_joins_its_prompt_where_decoding_drops_a_first_space(tmp_path):
    eager, _ = save_chat_model(tmp_path)
    words = {f"\u2581w{id}": id for id in range(eager.config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "\u2581w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    transformers.TokenizersBackend(tokenizer_object=backend).save_pretrained(tmp_path)
    expected = backend.decode([5, 9, *eager_answer(eager, [5, 9], 3)])
    with built(tmp_path) as server, server.client() as client:
        create = partial(client.completions.create, model="tiny", prompt="w5 w9", max_tokens=3, temperature=0)
        assert "w5 w9" + create().choices[0].text == expected == create(echo=True).choices[0].text
        assert "w5 w9" + "".join(each.choices[0].text for each in create(stream=True)) == expected


def test_a_recording_is_transcribed_whole_and_streamed(tmp_path):
    eager = encoders.save_tiny(tmp_path, "WhisperForConditionalGeneration")
    encoders.save_tokenizer(tmp_path)
    extractor = transformers.WhisperFeatureExtractor(8, sampling_rate=16000, hop_length=800, chunk_length=1)
    extractor.save_pretrained(tmp_path)
    sound, samples = recording(0.8)
    (ids,) = encoders.eager_tokens(eager, extractor(samples, sampling_rate=16000, return_tensors="pt"), 39)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).decode(ids, skip_special_tokens=True)
    silence = io.BytesIO()
    soundfile.write(silence, np.zeros((limits.AUDIO_SECONDS + 1) * 1000, np.int16), 1000, format="FLAC")
    with built(tmp_path) as server, server.client() as client:
        create = client.audio.transcriptions.create
        assert create(model="tiny", file=sound).text == expected != ""
        assert create(model="tiny", file=sound, response_format="text", temperature=0) == expected
        *deltas, done = create(model="tiny", file=sound, stream=True)
        assert "".join(each.delta for each in deltas) == done.text == expected
        for changes, named in [
            ({"file": b"no sound"}, "not sound"),
            ({"file": silence.getvalue()}, "seconds of sound"),
            ({"prompt": "Hello"}, "prompt"),
            ({"response_format": "srt"}, "response_format"),
        ]:
            with pytest.raises(openai.BadRequestError, match=named):
                create(**{"model": "tiny", "file": sound} | changes)
        assert server.fetch("/v1/audio/transcriptions", {"file": "talk.wav"})[0] == 400


def test_an_image_is_taken_only_as_a_data_url_and_is_part_of_the_prefix(tmp_path):
    eager = vision_language.save_tiny(tmp_path, "qwen2_5_vl")
    vision_language.save_processor(tmp_path, "qwen2_5_vl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
    images = list(map(Image.fromarray, pixels))
    images[0].save(tmp_path / "cat.png")

    def expected(image):
        ids = torch.tensor([[vision_language.IMAGE] * 64 + [5, 9, 5]])
        tensors = {"input_ids": ids, "mm_token_type_ids": (ids == vision_language.IMAGE).int()}
        (new,) = vision_language.greedy(eager, {**tensors, **processor(image, return_tensors="pt")}, 6)
        return tokenizer.decode(new, skip_special_tokens=True)

    with built(tmp_path) as server, server.client() as client:

        def ask(*urls):
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            parts.append({"type": "text", "text": "w9"})
            call = dict(max_tokens=6, temperature=0, extra_body={"ignore_eos": True})
            answer = client.chat.completions.create(
                model="tiny", messages=[{"role": "user", "content": parts}], **call
            )
            return answer.choices[0].message.content

        assert (
            ask(data_url(images[0])) == expected(images[0]) != expected(images[1]) == ask(data_url(images[1]))
        )
        for url, named in [
            (f"{server.url}/health", "data URL"),
            ((tmp_path / "cat.png").as_uri(), "data URL"),
            (data_url(images[0])[:200], "cannot read"),
            (data_url(images[0], "TIFF"), "formats"),
            (data_url(Image.new("1", (8001, 8000))), "pixels"),
        ]:
            with pytest.raises(openai.BadRequestError, match=named):
                ask(url)
        with pytest.raises(openai.BadRequestError, match="in its images alone"):
            ask(*[data_url(images[0])] * limits.IMAGES)
        assert 'route="/health"' not in server.fetch("/metrics")[1]
