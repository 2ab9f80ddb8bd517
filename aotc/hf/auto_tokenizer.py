"""Asks transformers' AutoTokenizer what a model's files mean. It imports transformers when it is called."""

import contextlib
import importlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from aotc.errors import Error, UsageError
from aotc.hf.as_folder import as_folder
from aotc.hf.file_groups import VOCABULARIES
from aotc.hf.files import ModelFiles
from aotc.hf.tokenizer_record import TokenizerSettings, has_tokenizer, hold_tokenizer, is_listed, write_record

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

SAVE_HINT = "pass token ids, or save the tokenizer beside config.json with save_pretrained"
# A class that overrides one of these methods does more than its backend.
_ENCODING = ("__call__", "_encode_plus", "_convert_encoding", "set_truncation_and_padding")
_DECODING = ("decode", "_decode", "clean_up_tokenization")
_CHATTING = ("apply_chat_template", "get_chat_template")
# What `clean_up_tokenization_spaces` closes up. `describe` checks that transformers still does just this.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_SAMPLE = " It is  naïve,\n河 🌊 12345 " + " a".join(_SPACED)


def tidy_spaces(text: str) -> str:
    """`text` without the spaces that a tokenizer of words puts before punctuation."""
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def make_tokenizer(files: ModelFiles) -> "PreTrainedTokenizerBase":
    """What AutoTokenizer makes of the model's files. Code that comes with the model is never run."""
    transformers = importlib.import_module("transformers")
    names = hold_tokenizer(files)
    with as_folder(files, names) as folder:
        try:
            config = None
            if is_listed(files, _special_names()):
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
                config.name_or_path = files.name.partition("@")[0]
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
        except Exception as error:  # transformers raises whatever a tokenizer's class does
            raise _failure(files, names, error) from error
    _check_vocabulary(files, tokenizer)
    return tokenizer


def backend_of(tokenizer: "PreTrainedTokenizerBase") -> "Tokenizer | None":
    """The `tokenizers.Tokenizer` inside, which a class that is all Python lacks."""
    has_one = isinstance(tokenizer, importlib.import_module("transformers").TokenizersBackend)
    return tokenizer.backend_tokenizer if has_one else None


def describe(tokenizer: "PreTrainedTokenizerBase") -> TokenizerSettings:
    """The settings of `tokenizer`. Its backend is left as it is for a plain call, with no padding."""
    backend, template = backend_of(tokenizer), tokenizer.chat_template
    sample = None if backend is None or _overrides(tokenizer, _ENCODING) else _round_trip(tokenizer, backend)
    python_encode = python_decode = sample is None
    tidies = False
    if sample is not None:
        raw, theirs = sample
        tidies = theirs != raw
        cannot_tell = bool(tokenizer.clean_up_tokenization_spaces) and tidy_spaces(raw) == raw
        python_decode = (
            _overrides(tokenizer, _DECODING) or cannot_tell or theirs not in (raw, tidy_spaces(raw))
        )
    length = tokenizer.model_max_length
    return TokenizerSettings(
        special_tokens=dict(tokenizer.special_tokens_map),
        special_ids=sorted(tokenizer.all_special_ids),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        max_length=int(length) if 0 < length < 1 << 31 else None,  # transformers has 1e30 for none.
        truncation_side=tokenizer.truncation_side,
        gives_token_types="token_type_ids" in tokenizer.model_input_names,
        split_special_tokens=bool(tokenizer.split_special_tokens),
        tidies_spaces=tidies,
        python_encode=python_encode,
        python_decode=python_decode,
        python_chat=backend is None or _overrides(tokenizer, _CHATTING),
        gives_mask="attention_mask" in tokenizer.model_input_names,
        padding_side=tokenizer.padding_side,
        tool_template=template.get("tool_use") if isinstance(template, dict) else None,
    )


def record_tokenizer(files: ModelFiles) -> bytes | None:
    """What lets a load with these files do without transformers, if anything can."""
    from tokenizers import Tokenizer

    try:
        if not has_tokenizer(files):
            return None
        with quiet():
            tokenizer = make_tokenizer(files)
        settings, backend = describe(tokenizer), backend_of(tokenizer)
        if backend is None or settings.python_encode:
            return None
        saved = backend.to_str()
        again = Tokenizer.from_str(saved)
    except Exception:  # A build needs no tokenizer. A load that uses it asks again, and names the fault.
        return None
    # Reading a backend numbers its added tokens afresh, which may not give what transformers had.
    if again.get_added_tokens_decoder() != backend.get_added_tokens_decoder():
        return None
    forms = [files]
    # The record is whole without this form, so a class that cannot save itself only does without it.
    with contextlib.suppress(Exception), quiet():
        fine_tune, twin = _saved_again(files)
        if describe(twin) == settings and twin.backend_tokenizer.to_str() == saved:
            forms.append(fine_tune)
    return write_record(forms, _special_names(), settings, saved)


def _saved_again(files: ModelFiles) -> tuple[ModelFiles, "PreTrainedTokenizerBase"]:
    """The files that `save_pretrained` gives a fine-tune, held in memory, and what they make."""
    version = importlib.import_module("transformers").__version__
    with tempfile.TemporaryDirectory(prefix="aotc-") as folder:
        # A fresh one, since a call changes the padding and truncation that are saved.
        make_tokenizer(files).save_pretrained(folder)
        Path(folder, "config.json").write_text(json.dumps(files.config | {"transformers_version": version}))
        fine_tune = ModelFiles(files.name, files.spec, Path(folder))
        fine_tune.hold(["config.json"])
        return fine_tune, make_tokenizer(fine_tune)


def _round_trip(tokenizer: "PreTrainedTokenizerBase", backend: "Tokenizer") -> tuple[str, str] | None:
    """A sample as the backend decodes it and as the tokenizer does, if both encode it alike."""
    try:
        with quiet():
            # A call also sets the backend up, as with the language token of a translator.
            ids = tokenizer(_SAMPLE)["input_ids"]
            theirs = str(tokenizer.decode(ids, skip_special_tokens=True))
        if ids != backend.encode(_SAMPLE).ids:
            return None
        return backend.decode(ids, skip_special_tokens=True), theirs
    except Exception:  # tokenizers raises nothing narrower for a word that a small vocabulary lacks.
        return None


def _special_names() -> Sequence[str]:
    auto = importlib.import_module("transformers.models.auto.tokenization_auto")
    return getattr(auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", ())


def _overrides(tokenizer: "PreTrainedTokenizerBase", methods: Sequence[str]) -> bool:
    classes = type(tokenizer).__mro__
    derived = classes[: classes.index(importlib.import_module("transformers").TokenizersBackend)]
    return any(method in vars(cls) for cls in derived for method in methods)


def _check_vocabulary(files: ModelFiles, tokenizer: "PreTrainedTokenizerBase") -> None:
    """Given no vocabulary, transformers makes a tokenizer of a few special tokens, and says nothing."""
    if backend_of(tokenizer) and files.read("tokenizer.json"):
        return
    wanted = [name for name in tokenizer.vocab_files_names.values() if name != "tokenizer_config.json"]
    # Reading raises for a file that was never fetched.
    found = [name for name in wanted if files.read(name)]
    if wanted and not found and not any(map(files.read, VOCABULARIES)):
        raise UsageError(f"{files.name} has no {' or '.join(wanted)}, so it cannot use text", SAVE_HINT)


def _failure(files: ModelFiles, names: Sequence[str], error: Exception) -> Error:
    if "trust_remote_code" in str(error):
        return UsageError(
            f"the tokenizer of {files.name} is code that comes with the model, which aotc never runs",
            "make the token ids with transformers, and pass those",
        )
    try:
        for name in names:
            if name.endswith(".json"):
                files.json(name)
        if not files.read("tokenizer.json"):
            files.hold(VOCABULARIES)
    except Error as named:  # A file that is not JSON, or one that was never fetched.
        return named
    cause = " ".join(str(error).split())[:300]
    return UsageError(f"transformers cannot make the tokenizer of {files.name}: {cause}", SAVE_HINT)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keeps transformers from warning of calls that the user did not make."""
    logging = importlib.import_module("transformers").logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
