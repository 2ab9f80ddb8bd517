"""How a server stops: on a signal, when its engine fails, and when a rank dies."""

import os
import signal
from pathlib import Path

import openai
import pytest

import aotc
from tests.support.processes import wait_until
from tests.support.servers import eager_answer, serving

LONG = dict(
    model="tiny", prompt=[5], max_tokens=500, temperature=0, stream=True, extra_body={"ignore_eos": True}
)
FAULT = """
from aotc.runtime.engine import engine

def step(self, step=engine.Engine.step, count=iter(range(5))):
    if next(count, None) is None:
        raise RuntimeError("the card fell out")
    return step(self)

engine.Engine.step = step
"""


@pytest.fixture(scope="module")
def split(tiny):
    aotc.build(tiny.root / "model", level=0, tp=2, cache_dir=tiny.root / "cache")
    return [*tiny.flags, "--tp", 2]


def rank_process(server, rank):
    children = [path for path in Path("/proc").glob("[0-9]*/environ") if os.access(path, os.R_OK)]
    wanted = {f"AOTC_PARENT_PID={server.process.pid}".encode(), f"RANK={rank}".encode()}
    for path in children:
        try:
            if wanted <= set(path.read_bytes().split(b"\0")):
                return int(path.parent.name)
        except OSError:
            continue
    raise AssertionError("the rank has no process")


def test_ranks_answer_as_eager_does_and_finish_their_open_requests_on_sigterm(tiny, split):
    def text(ids, count, **options):
        return tiny.tokenizer.decode(
            eager_answer(tiny.eager, ids, count, **options), skip_special_tokens=True
        )

    with serving(*split, key="open-sesame") as server, server.client() as client:
        assert server.fetch("/v1/models", headers={"authorization": ""})[0] == 401
        with client.completions.create(**LONG) as dropped:
            next(dropped)
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="tiny", prompt=[999])
        sampled = client.completions.create(model="tiny", prompt=[7], n=2, temperature=2, logprobs=0)
        assert sampled.choices[0].text != sampled.choices[1].text
        answer = client.completions.create(model="tiny", prompt=[[7, 8], [9]], temperature=0)
        assert [each.text for each in answer.choices] == [text([7, 8], 16), text([9], 16)]

        stream = client.completions.create(**LONG | {"max_tokens": 150})
        server.process.terminate()
        assert "".join(each.choices[0].text for each in stream) == text([5], 150, eos_token_id=None)
        assert server.process.wait(60) == 0, server.log()


def test_a_dead_rank_fails_the_open_requests_and_the_command(split):
    with serving(*split) as server, server.client() as client:
        follower, stream = rank_process(server, 1), client.completions.create(**LONG)
        next(stream)
        os.kill(follower, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="cannot reach the other ranks"):
            list(stream)
        assert server.process.wait(20) == 1
        assert "rank 1 was killed" in server.log()


def test_a_failed_engine_fails_the_open_requests_and_the_command(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    path = os.pathsep.join([str(tmp_path), str(Path(aotc.__file__).parents[1])])
    with serving(*tiny.flags, env={"PYTHONPATH": path}) as server, server.client() as client:
        with pytest.raises(openai.InternalServerError, match="the card fell out"):
            client.completions.create(**LONG | {"stream": False})
        assert server.process.wait(20) == 1
        assert "error: RuntimeError: the card fell out" in server.log()


def test_after_a_signal_no_request_is_taken_and_a_second_signal_ends_the_open_ones(tiny):
    with serving(*tiny.flags) as server, server.client() as client:
        stream = client.completions.create(**LONG | {"prompt": [[5]] * 8}, n=128)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "stopping" in server.log())

        def is_closed():
            try:
                return not server.fetch("/health")
            except OSError:
                return True

        wait_until(is_closed)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="stopped before the answer was complete"):
            list(stream)
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log()
