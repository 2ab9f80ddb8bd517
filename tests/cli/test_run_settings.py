"""The flags of `aotc run` that override a model's generation config."""

import pytest

from aotc import api
from aotc.cache.location import open_store
from aotc.runtime.sampling.config import GenerationConfig
from aotc.runtime.sampling.params import SamplingParams
from tests.support.bundles import aotc_command, model_folder, publish
from tests.support.echo_rank import Echo


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on a model whose file states `stated`, and gives the result and the settings used."""
    publish(open_store())
    model = model_folder(tmp_path / "tiny")

    def run(stated, *words):
        used = []

        class Configured(Echo):
            def stream(self, ids, details, **options):
                used.append(GenerationConfig(stated).params(options))
                return super().stream(ids)

        monkeypatch.setattr(api, "load", lambda **_: Configured())
        return aotc_command("run", "--model", model, "--prompt", "hi", *words), used

    return run


def test_flags_override_the_file(run):
    stated = {"do_sample": True, "temperature": 0.5, "top_k": 9, "repetition_penalty": 2}
    assert run(stated)[1] == [SamplingParams(0.5, top_k=9, repetition_penalty=2)]
    assert run(stated, "--temperature", "0", "--repetition-penalty", "1")[1] == [SamplingParams()]
    words = ("--top-k", "0", "--min-p", "0.1", "--min-new-tokens", "3", "--set", "suppress-tokens=[1, 2]")
    assert run(stated, *words)[1] == [
        SamplingParams(0.5, min_p=0.1, min_new_tokens=3, repetition_penalty=2, suppress_tokens=(1, 2))
    ]


@pytest.mark.parametrize("stated", [{"num_beams": 2}, {"stop_strings": ["."]}])
def test_the_hint_for_a_refused_setting_works_as_typed(run, stated):
    refused, _ = run(stated)
    words = refused.stderr.split()
    assert refused.exit_code == 2 and run(stated, *words[words.index("--set") :][:2])[1] == [SamplingParams()]


@pytest.mark.parametrize(("pair", "says"), [("top_k", "NAME=JSON"), ("topk=1", "did you mean top_k")])
def test_a_setting_that_is_badly_written_is_wrong_usage(run, pair, says):
    result, used = run({}, "--set", pair)
    assert (result.exit_code, used) == (2, []) and says in result.stderr
