"""Times rivals in turns."""

import statistics
import time
from collections.abc import Callable, Mapping


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each contender's figures. They take turns, so a change of load affects them alike."""
    figures = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in figures) for name in contenders}


def seconds_per_call(
    call: Callable[[], object], count: int, wait: Callable[[], None] = lambda: None
) -> float:
    """The mean time of `count` calls. `wait` returns when the device is idle."""
    wait()
    started = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - started) / count
