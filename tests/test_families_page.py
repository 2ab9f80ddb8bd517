"""Keeps the table in docs/families.md equal to what the suite tests."""

import re
from pathlib import Path

import transformers

from tests.support import decoders, encoders, hybrids, passes, towers, vision_language

PAGE = Path(__file__).parents[1] / "docs" / "families.md"


def model_types(names, images=False):
    classes = [getattr(transformers, name) for name in names]
    return {c.config_class.model_type for c in classes if (c.main_input_name == "pixel_values") == images}


def test_the_table_lists_exactly_the_tested_architectures():
    rows = re.findall(r"^\| \[(.+?)\]\(.+\| (?:yes|no) \| (.+) \|$", PAGE.read_text(), re.MULTILINE)
    one_pass = [name for names in encoders.ENCODERS.values() for name in names]
    assert {family: set(re.findall(r"`(.+?)`", listed)) for family, listed in rows} == {
        "decoder": set(decoders.SETTINGS),
        "mixture of experts": set(passes.EXPERTS),
        "hybrid": set(hybrids.HYBRIDS),
        "vision-language": {*vision_language.SETTINGS, *towers.SETTINGS},
        "text encoder": model_types(one_pass),
        "vision": model_types(one_pass, images=True),
        "dual encoder": model_types(encoders.DUAL_ENCODERS),
        "CTC speech": model_types(encoders.CTC),
        "encoder-decoder": model_types(encoders.SEQ2SEQ),
    }
