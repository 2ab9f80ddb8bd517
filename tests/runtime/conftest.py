import pytest

from aotc.layers.memory import Memory
from tests.support.toy_decoder import Toy


@pytest.fixture(scope="session")
def toy():
    return Toy()


@pytest.fixture(scope="module", autouse=True)
def nan_in_unused_slots():
    """Fills every new KV store with NaN, so that reading a slot that was never written shows."""
    create = Memory.__init__

    def poisoned(self, *args, **kwargs):
        create(self, *args, **kwargs)
        for keys, values in self.stores["attention"].layers:
            keys.fill_(float("nan"))
            values.fill_(float("nan"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Memory, "__init__", poisoned)
        yield
