"""Makes modules of bare forward functions, and serves them."""

from torch import nn

import aotc
from tests.support import plans


def module_of(forward, **attributes):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module.eval()


def attach_whole(module, example, cache, **options):
    """`module`, built as one program and attached."""
    assert plans.places(plans.build(module, example, cache, **options)) == [[""]]
    return aotc.attach(module, cache_dir=cache)
