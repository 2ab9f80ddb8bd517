"""Runs the examples of the manual and of the released manual, and checks the manual's links.

The models are tiny ones, in folders named as the hub's.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import wave
from pathlib import Path

import click
import pytest
import torch
import transformers
from PIL import Image

import aotc
from aotc.api import building
from aotc.cache.location import open_store
from aotc.cache.query import list_builds
from aotc.cli import main
from tests.support import chat_formats, decoders, encoders, vision_language
from tests.support.bundles import aotc_command
from tests.support.hub import set_offline
from tests.support.processes import ROOT

peft = pytest.importorskip("peft")

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
REPOSITORY_PATH = r"(?<![\w/.])(?:aotc|scripts|tests|examples)/[\w/.-]*\w"
RELEASE = "d6b799c"
# The released manual's code blocks by page, kept in a file because a shallow clone has no history.
_, *_SECTIONS = re.split(r"^## (.+)$", (ROOT / "tests/formats/released_examples.md").read_text(), flags=re.M)
RELEASED = dict(zip(_SECTIONS[::2], _SECTIONS[1::2], strict=True))
CHAT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
TOOLS = "Qwen/Qwen3-0.6B"
ENCODERS = {
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "BertForSequenceClassification",
    "dslim/bert-base-NER": "BertForTokenClassification",
    "distilbert/distilbert-base-cased-distilled-squad": "DistilBertForQuestionAnswering",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "openai/clip-vit-base-patch32": "CLIPModel",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
}
# The pages that take a bundle for granted, and its model.
BUILT = dict.fromkeys(["generation", "kv-cache", "shipping", "cache", "checks"], CHAT)
BUILT |= {"vision-language": VISION, "chats": TOOLS}


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def examples(text):
    """What this file runs of a page, in order: each Python block, and the words of each `aotc` command."""
    found = []
    for language, block in blocks(text):
        if language == "python":
            found.append(block)
        elif language == "sh":
            lines = [line for line in block.splitlines() if line.startswith("aotc ")]
            found += [tuple(shlex.split(line, comments=True)[1:]) for line in lines]
    return found


def pages_to_run():
    """Today's pages with examples, and each released page with an example that none of those has."""
    # tests/modules/test_manual.py runs the examples of modules.md, compiled.
    today = {page: examples(path.read_text()) for page, path in PAGES.items() if page != "modules"}
    released = {page: examples(text) for page, text in RELEASED.items() if page != "modules"}
    kept = {example for found in today.values() for example in found}
    return [pytest.param(page, found, id=page) for page, found in today.items() if found] + [
        pytest.param(page, found, id=f"released-{page}")
        for page, found in released.items()
        if not kept.issuperset(found)
    ]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Every model and file that an example names."""
    root = tmp_path_factory.mktemp("manual")
    chat = decoders.save_tiny(root / CHAT, "llama", vocab_size=3600, max_position_embeddings=256)
    (root / CHAT / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for name, cls in ENCODERS.items():
        encoders.save_tiny(root / name, cls)
    for name in (CHAT, *ENCODERS):
        encoders.save_tokenizer(root / name)
    for name in ("org/name", "distilbert/distilgpt2", "fine-tune"):
        shutil.copytree(root / CHAT, root / name)
    decoders.save_tiny(root / TOOLS, "llama", vocab_size=320, max_position_embeddings=2048)
    config = (root / TOOLS / "config.json").read_text()
    chat_formats.save_chat_tokenizer(root / TOOLS, chat_formats.FORMATS["qwen"])
    (root / TOOLS / "config.json").write_text(config)
    vision_language.save_tiny(root / VISION, "idefics3")
    vision_language.save_processor(root / VISION, "idefics3")
    for name in ("google/vit-base-patch16-224", "openai/clip-vit-base-patch32"):
        encoders.save_image_processor(root / name)
    encoders.save_tiny(root / "facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC")
    encoders.save_ctc_processor(root / "facebook/wav2vec2-base-960h")
    sound = transformers.WhisperFeatureExtractor(8, sampling_rate=16000, hop_length=800, chunk_length=1)
    sound.save_pretrained(root / "openai/whisper-tiny")
    adapted = peft.get_peft_model(chat, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    for name in ("pirate", "lawyer"):
        adapted.save_pretrained(root / name)
    for name in ("cat.jpg", "photo.jpg"):
        Image.new("RGB", (30, 20), "orange").save(root / name)
    with wave.open(str(root / "talk.wav"), "wb") as talk:
        talk.setparams((1, 2, 8000, 0, "NONE", ""))
        talk.writeframes(bytes(range(256)) * 8)
    shutil.copy(ROOT / "examples" / "prewarm.yaml", root)
    return root


@pytest.fixture
def reader(files, tmp_path, monkeypatch):
    """A working folder with those files, where every build is at -O0 and the hub is not asked."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    set_offline(monkeypatch)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(building, "list_builds", lambda given, file: list_builds(given | {"level": 0}, file))


def fill_in(words):
    """A command, with something real for each of the manual's placeholders."""
    stored = open_store().scan()[0]
    real = {"s3://team/aotc": ["remote"], "shard-*.tar": Path().glob("shard-*.tar")}
    real |= {"KEY...": [each.key for each in stored], "DIGEST": [each.digest for each in stored]}
    return [each for word in words for each in real.get(word, [word])]


def run_python(block, monkeypatch):
    """Runs a block, with the names that the manual leaves to its reader."""
    if "MODEL_DIGEST" in block:
        bundles = json.loads(aotc_command("explain", "--model", "org/name", "--json").stdout)["lookups"]
        monkeypatch.setenv("MODEL_DIGEST", bundles[0]["digest"])
    names = {"aotc": aotc, "module": torch.nn.Linear(4, 2), "x": torch.ones(3, 4), "text": "", "images": []}
    names["processor"] = lambda **_: vision_language.batch("idefics3", [[(1, 1)]])
    Path("example.py").write_text(block)
    runpy.run_path("example.py", names)


@pytest.mark.parametrize(("page", "found"), pages_to_run())
def test_the_examples_of_a_page_run_in_order(page, found, reader, monkeypatch):
    if page in BUILT:
        aotc.build(BUILT[page])
    if page in ("shipping", "cache"):
        assert aotc_command("push", "remote").exit_code == 0
        for name in ("bundles.tar", "shard-1.tar", "shard-2.tar"):
            assert aotc_command("export", "-o", name).exit_code == 0
    for example in found:
        if isinstance(example, str):
            run_python(example, monkeypatch)
        elif example[0] == "doctor":
            # What doctor finds depends on the machine, but it must take the flags: 2 is a usage error.
            assert aotc_command(*example).exit_code in (0, 1), example
        else:
            result = aotc_command(*fill_in(example))
            assert result.exit_code == 0, (example, result.output)


@pytest.mark.parametrize("page", ["commands", "modules"])
def test_released_examples_that_other_tests_run_are_still_on_their_page(page):
    """tests/cli/test_completion.py, recipes/test_file.py and modules/test_manual.py read today's pages."""
    assert set(blocks(RELEASED[page])) <= set(blocks(PAGES[page].read_text()))


def test_every_path_in_a_released_example_exists():
    paths = set(re.findall(REPOSITORY_PATH, "".join(RELEASED.values())))
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_kept_examples_are_those_of_the_release():
    command = ["git", "-C", ROOT, "grep", "-h", "", RELEASE, "--", "README.md", "docs/*.md"]
    if not shutil.which("git") or (manual := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"needs git, and a clone whose history has commit {RELEASE}")
    assert blocks("".join(RELEASED.values())) == blocks(manual.stdout.decode())


@pytest.mark.parametrize("page", PAGES)
def test_every_link_path_and_flag_on_a_page_exists(page):
    text = PAGES[page].read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", text):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    for path in re.findall(REPOSITORY_PATH, text):
        assert (ROOT / path.partition("/NAME")[0]).exists(), path
    for name, rest in re.findall(r"(?:^|`)aotc ([a-z]+) ([^`#\n]*)", text, re.MULTILINE):
        if command := main.get_command(click.Context(main), name):
            each = [command, *getattr(command, "commands", {}).values()]
            flags = {flag for one in each for option in one.params for flag in option.opts}
            assert set(re.findall(r"--[\w-]+", rest)) <= flags, (name, rest)
