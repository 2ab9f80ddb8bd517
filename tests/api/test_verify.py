"""`aotc.verify` on hand-made bundles. tests/end_to_end/test_against_eager.py compares real ones."""

from math import inf, nan

import pytest
import torch

import aotc
from aotc.api.verify.compare_pieces import distance
from aotc.cache.location import open_store
from tests.support.bundles import aotc_command, flip_bit, publish, republish


def test_damage_is_returned_for_the_bundle_that_has_it_and_nothing_is_printed(tmp_path, capfd):
    store = open_store(tmp_path / "cache")
    whole, damaged = publish(store), publish(store, code=b"other", tp=2)
    assert aotc.verify(cache_dir=store.root)
    (artifact,) = damaged.artifacts
    flip_bit(store.root / artifact)

    result = aotc.verify(cache_dir=store.root)
    assert not result and not result.ok and isinstance(result.error, aotc.CorruptArtifact)
    found = {bundle.key: bundle for bundle in result.bundles}
    assert (found[whole.key].ok, found[damaged.key].ok) == (True, False)
    assert artifact in found[damaged.key].problems[0]
    assert capfd.readouterr() == ("", "")


def test_a_bundle_from_a_later_aotc_fails_but_is_not_called_damaged():
    republish(open_store(), publish(open_store()), format=99)
    result = aotc.verify()
    assert result.bundles[0].too_new and isinstance(result.error, aotc.CacheMiss)
    assert "upgrade aotc" in result.error.hint
    command = aotc_command("verify")
    assert command.exit_code == 1 and "TOO NEW" in command.stdout and "repair" not in command.stderr


def test_keys_may_be_one_prefix_or_several():
    first, second, _ = (publish(open_store(), tp=ranks).key for ranks in (1, 2, 3))
    for keys, expected in [(first[:12], [first]), ((second, first[:12], first), [second, first])]:
        assert [bundle.key for bundle in aotc.verify(keys).bundles] == expected


def test_a_comparison_of_nothing_is_no_pass():
    publish(open_store(), target="sm_70")
    result = aotc.verify(against_eager=True)
    (bundle,) = result.bundles
    assert (bundle.ok, bundle.eager.result, result.ok) == (True, "skipped", False)
    assert "no bundle could be compared" in result.error.message


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"keys": "no such key"}, aotc.CacheMiss, "starts with 'no such key'"),
        ({"keys": [7]}, aotc.UsageError, "keys cannot be"),
        ({"cache_dir": "no/such/cache"}, aotc.CacheMiss, "there is no aotc cache"),
        ({"model": "org/name"}, aotc.UsageError, "add --against-eager"),
        ({"against_eager": True, "model": print}, aotc.UsageError, "model cannot be"),
        ({"against_eager": True, "trust_remote_code": True}, aotc.UsageError, "a model that you name"),
        ({"against_eager": True, "model": "x", "trust_remote_code": "no"}, aotc.UsageError, "True or False"),
    ],
)
def test_a_wrong_argument_raises(options, error, says):
    publish(open_store())
    with pytest.raises(error, match=says):
        aotc.verify(**options)


@pytest.mark.parametrize(
    ("actual", "expected", "far"),
    [
        ([3, 5], [3, 4], 0.2),
        ([3.0, 5.0, -inf, nan], [3.0, 4.0, -inf, nan], 0.2),
        ([3 + 5j], [3 + 4j], 0.2),
        ([3.0, nan], [3.0, 4.0], inf),
        ([3.0, inf], [3.0, -inf], inf),
        ([3.0], [3.0, 3.0], inf),
    ],
)
def test_distance_is_relative_and_misses_no_part_of_a_result(actual, expected, far):
    assert distance(torch.tensor(actual), torch.tensor(expected)) == pytest.approx(far)
