"""`close` frees what a model holds and leaves its group, and a later call says so."""

import gc
import threading
import weakref
from functools import partial

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import aotc
from aotc.runtime.tasks.decoder.model import Decoder
from tests.support.decoders import PROMPTS, greedy, save_tiny
from tests.support.processes import finish, run_ranks, start_ranks
from tests.support.toy_decoder import PLAIN, Toy, ToyRank, prompt


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("closing")
    eager = save_tiny(root / "model", "llama", num_hidden_layers=1)
    for ranks in (1, 2):
        aotc.build(root / "model", cache_dir=root / "cache", level=0, target="cpu", tp=ranks)
    return {"model": root / "model", "cache_dir": root / "cache"}, eager


def test_closing_frees_the_weights_and_the_store_though_the_model_and_a_stream_are_kept(built):
    bundle, eager = built
    gc.disable()
    try:
        with aotc.load(**bundle) as model:
            stream, unread = model.stream(PROMPTS[0], 9, ignore_eos=True), model.stream(PROMPTS[0])
            assert [next(stream)] == greedy(eager, PROMPTS[0], 1)
            held = list(map(weakref.ref, model._backbone.executor.weights.values()))
            held.append(
                weakref.ref(model._generation._started[0]._runner.memory.stores["attention"].layers[0][0])
            )
        assert [reference() for reference in held] == [None] * len(held)
    finally:
        gc.enable()
    model.close()
    assert aotc.stats(model)["steps"] == 1 and not hasattr(model, "embed")
    for call in (
        lambda: next(stream),
        lambda: next(unread),
        lambda: model.generate([1]),
        lambda: model([[1]]),
        lambda: model.step([1], [0], [0]),
        lambda: model.encode("hello"),
        model.warmup,
        model.unload_lora,
        model.__enter__,
    ):
        with pytest.raises(aotc.UsageError, match="the model is closed"):
            call()


@pytest.mark.parametrize("family", ["encoder", "encoder-decoder"])
def test_other_families_close_too(family, tmp_path):
    if family == "encoder":
        sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        eager = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes))
    else:
        sizes = dict(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
        eager = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=20, **sizes))
    eager.save_pretrained(tmp_path / "model")
    aotc.build(tmp_path / "model", level=0, target="cpu")
    weights = {name: tensor.clone() for name, tensor in eager.state_dict().items()}
    held = [StorageWeakRef(tensor.untyped_storage()) for tensor in weights.values()]
    gc.disable()
    try:
        with aotc.load(tmp_path / "model", weights=weights) as model:
            del weights
            calls = [partial(model, torch.tensor([[3, 4]]))]
            if family == "encoder-decoder":
                calls = [
                    partial(model.generate, [3, 4], 2),
                    model.stream([3, 4], 9, ignore_eos=True).__next__,
                ]
            for call in calls:
                call()
            assert not all(storage.expired() for storage in held)
        assert all(storage.expired() for storage in held)
    finally:
        gc.enable()
    for call in (*calls, model.warmup):
        with pytest.raises(aotc.UsageError, match="the model is closed"):
            call()


def test_a_call_on_another_thread_ends_with_that_error():
    rank, running, failures = ToyRank(Toy([PLAIN])), threading.Event(), []
    rank.before_cut = running.set
    model = Decoder(rank)

    def generate():
        try:
            while True:
                model.generate(prompt(3), 150)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=generate, daemon=True)
    thread.start()
    running.wait()
    model.close()
    thread.join()
    assert [error.message for error in failures] == ["the model is closed"]


def test_ranks_leave_with_their_last_model_and_can_join_again(built):
    bundle, eager = built
    code = """
        import os, torch.distributed as dist
        def answer(model):
            return model.generate(given["prompt"], 4, ignore_eos=True)
        torch.manual_seed(int(os.environ["RANK"]))
        first, second = aotc.load(**given["bundle"]), aotc.load(**given["bundle"])
        result = {"sampled": first.generate([[5], [5]], 9, temperature=3.0, repetition_penalty=2.0)}
        first.close()
        result["answers"], result["joined"] = [answer(second)], [dist.is_initialized()]
        if not (child := os.fork()):
            try:
                answer(second)
            except aotc.Error as error:
                second.close()
                os._exit(0 if "is a fork of rank" in error.message else 1)
            os._exit(2)
        result["child"] = os.waitpid(child, 0)[1]
        second.close()
        result["joined"].append(dist.is_initialized())
        with aotc.load(**given["bundle"]) as third:
            result["answers"].append(answer(third))
        dist.init_process_group("gloo")
        with aotc.load(**given["bundle"]) as fourth:
            result["answers"].append(answer(fourth))
        result["joined"].append(dist.is_initialized())
        dist.destroy_process_group()
    """
    first, second = run_ranks(2, code, {"bundle": bundle, "prompt": PROMPTS[0]})
    assert first == second and first["sampled"][0] != first["sampled"][1]
    assert first["answers"] == [greedy(eager, PROMPTS[0], 4)] * 3
    assert (first["joined"], first["child"]) == ([True, False, True], 0)


def test_graphs_are_released_before_any_group_ends_on_close_and_at_exit(tmp_path):
    code = """
        import torch.distributed as dist
        from types import SimpleNamespace
        from aotc.runtime.group import Group
        def note(event):
            with open(given, "a") as log:
                log.write(event + " ")
        destroy = dist.destroy_process_group
        dist.destroy_process_group = lambda group=None: (note("group" if group else "world"), destroy(group))
        closed, kept = Group(), Group()
        closed.captured_on(SimpleNamespace(release_graphs=lambda: note("closed")))
        kept.captured_on(SimpleNamespace(release_graphs=lambda: note("kept")))
        closed.leave()
    """
    finish(*start_ranks(1, code, tmp_path / "log"))
    assert (tmp_path / "log").read_text() == "closed group kept world "
