"""A child that is forked while other threads use a model can use it too."""

import os
import threading
import time
from types import SimpleNamespace

import pytest

from aotc.runtime.locks import Depth, new_lock
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support import forks
from tests.support.processes import run_without_compiler
from tests.support.toy_decoder import PLAIN, Toy, ToyRank, prompt

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.* may lead to deadlocks")


def test_a_child_generates_though_threads_were_generating():
    toy, running, stop = Toy([PLAIN]), threading.Event(), threading.Event()
    rank = ToyRank(toy)
    rank.before_cut = running.set
    model, expected, answers = Decoder(rank), toy.greedy(prompt(5), 8), []

    def generate():
        while not stop.is_set():
            answers.append(model.generate(prompt(5), 8))

    threads = [threading.Thread(target=generate) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        running.wait()
        children = [forks.start(lambda: model.generate(prompt(5), 8) != expected) for _ in range(3)]
        assert [forks.finish(child) for child in children] == [0] * 3
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert answers and answers == [expected] * len(answers)


def test_a_fork_waits_for_nested_work_and_leaves_each_lock_free():
    inner, outer, started, done = new_lock(), new_lock(Depth.BINDING), threading.Event(), []

    def work():
        with outer:
            started.set()
            time.sleep(0.1)
            with inner:
                done.append("all")

    def other_thread_works():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        return done

    thread = threading.Thread(target=work)
    thread.start()
    started.wait()
    child = forks.start(lambda: other_thread_works() != ["all"] * 2)
    thread.join()
    assert forks.finish(child) == 0 and other_thread_works() == ["all"] * 2


def test_a_child_makes_the_tokenizer_that_another_thread_was_making(monkeypatch):
    model, parent = Decoder(ToyRank(Toy([PLAIN]))), os.getpid()
    started, forked = threading.Event(), threading.Event()

    def slow_tokenizer(files):
        if os.getpid() == parent:
            started.set()
            forked.wait()
        return SimpleNamespace(encode=lambda text: [len(text)])

    monkeypatch.setattr("aotc.runtime.tasks.generative.Tokenizer", slow_tokenizer)
    thread = threading.Thread(target=model.encode, args=["first"])
    thread.start()
    started.wait()
    child = forks.start(lambda: model.encode("two") != [3])
    forked.set()
    thread.join()
    assert forks.finish(child) == 0


def test_a_fork_from_within_a_step_does_not_wait_for_itself():
    toy, statuses = Toy([PLAIN]), []
    rank = ToyRank(toy)
    rank.before_cut = lambda: statuses.append(forks.finish(forks.start(lambda: 0)))
    assert Decoder(rank).generate(prompt(3), 1) == toy.greedy(prompt(3), 1) and statuses == [0]


def test_a_child_does_not_wait_for_the_compute_threads_of_its_parent():
    code = """
        import os, signal
        from aotc.runtime.locks import new_lock
        new_lock()
        torch.set_num_threads(2)
        def total():
            return torch.ones(1 << 20).sum().item(), torch.get_num_threads()
        before = total()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(total() != before)
        result = [os.waitpid(child, 0)[1], total()]
    """
    assert run_without_compiler(code) == [0, [1 << 20, 2]]
