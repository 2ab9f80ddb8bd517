import gc

import pytest

from aotc.platform.collector import SELDOM, seldom_collecting


@pytest.mark.parametrize(("own", "inside"), [((700, 9, 8), SELDOM), ((0, 9, 8), (0, 9, 8))])
def test_the_callers_thresholds_come_back_even_after_an_error(own, inside):
    before = gc.get_threshold()
    gc.set_threshold(*own)
    own = gc.get_threshold()
    try:
        with pytest.raises(KeyError), seldom_collecting():
            with seldom_collecting():
                pass
            assert gc.get_threshold()[0] == inside[0]
            raise KeyError
        assert gc.get_threshold() == own
    finally:
        gc.set_threshold(*before)
