"""Times rivals in turns."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping


def in_turns(
    contenders: Mapping[str, Callable[[], float]],
    rounds: int,
    pick: Callable[[Iterable[float]], float] = statistics.median,
) -> dict[str, float]:
    """One figure for each contender. They take turns, so a change of load affects them alike."""
    figures = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: pick(each[name] for each in figures) for name in contenders}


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
