"""`aotc.record`, and `attach` on an object that holds modules."""

import contextlib
import copy
import functools
import gc
import threading
import time
import types
import warnings
import weakref

import pytest
import torch
from torch import nn

import aotc
from aotc.api.recorder import MOST_ALIKE, MOST_TEXTS, Recorder
from aotc.runtime.execute.pieces import PieceRunner
from cache_store import Store
from tests.support import plans
from tests.support.zoo import rand

pytestmark = pytest.mark.filterwarnings("error::aotc.FallbackWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 6)

    def forward(self, x, shift=None):
        return self.up(x).relu() if shift is None else self.up(x) + shift


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.table = Block(), Block(), nn.Parameter(rand(6, 6))

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def decode(self, z):
        return self.decoder.forward(z @ self.table)


class Pipe:
    def __init__(self):
        torch.manual_seed(0)
        self.coder, self.unused = Coder().eval(), Block().double()
        self.more = types.SimpleNamespace(heads={"eval": [Block().eval()]}, pipe=self)

    def __call__(self, x):
        return self.more.heads["eval"][0](self.coder.decode(x))


def recorded(thing, cache, calls, **options):
    """The build that these calls lead to."""
    with aotc.record(thing, cache_dir=cache, level=0, **options) as recording:
        calls()
    return recording.result.builds[0]


def with_forward(forward, **buffers):
    module = type("Own", (Block,), {"forward": forward})()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module.eval()


def in_thread(call):
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()


def test_a_holder_is_recorded_by_any_method_thread_and_mode_and_a_repeat_is_a_hit(tmp_path, capsys):
    pipe, x = Pipe(), rand(4, 6)
    before = [set(vars(module)) for module in pipe.coder.modules()]

    def calls():
        pipe(x)
        with torch.inference_mode():
            pipe(x * 2)
        in_thread(torch.no_grad()(lambda: pipe.coder.encoder(x)))

    built = recorded(pipe, tmp_path, calls)
    assert sorted(place for places in plans.places(built.outcome) for place in places) == [
        "coder.decoder",
        "coder.encoder",
        "more.heads.eval_.0",
    ]
    # Each of 5 blocks is a product of 288 operations and 24 more, and `decode` makes two such products.
    assert built.outcome.manifest.report["compiled_share"] == pytest.approx(5 * 312 / (5 * 312 + 2 * 288))
    printed = capsys.readouterr().out
    assert "73.0% of the work is compiled" in printed and "replayed 5 distinct calls" in printed
    assert "coder.decode left in Python: only a forward is compiled (27.0% of the work)" in printed
    assert [set(vars(module)) for module in pipe.coder.modules()] == before

    again = recorded(pipe, tmp_path, calls)
    assert again.present and again.outcome.notes[0] == built.outcome.notes[0]

    served = aotc.attach(Pipe(), cache_dir=tmp_path, digest=built.outcome.manifest.digest)
    y = rand(9, 6)
    torch.testing.assert_close(served(y), pipe(y))
    assert (aotc.stats(served)["calls"], aotc.stats(served)["bypasses"]) == ({"dynamic": 2}, 0)
    with pytest.warns(aotc.FallbackWarning, match="unused was called .* inside aotc.record"):
        served.unused(y.double())
    assert aotc.stats(served)["bypasses"] == 1
    assert [set(vars(module)) for module in aotc.detach(served).coder.modules()] == before


def test_a_way_around_compiled_code_is_counted_and_recording_it_keeps_the_earlier_calls(tmp_path):
    coder, x = Coder().eval(), rand(4, 6)
    eager = copy.deepcopy(coder)
    recorded(coder, tmp_path, lambda: coder(x))
    aotc.attach(coder, cache_dir=tmp_path)
    with pytest.warns(aotc.FallbackWarning, match="decoder was called .* bypasses the compiled code"):
        torch.testing.assert_close(coder.decode(x), eager.decode(x))
    assert aotc.stats(coder)["bypasses"] == sum(aotc.stats(coder)["fallbacks"].values()) == 1

    recorded(coder, tmp_path, lambda: coder.decode(x))
    coder(x)
    assert aotc.stats(coder)["calls"] == {"dynamic": 1}, "what was attached before is still attached"
    recorded(coder, tmp_path, lambda: coder.decoder(x, x + 1))
    assert recorded(coder, tmp_path, lambda: coder(x)).present
    aotc.attach(coder, cache_dir=tmp_path)
    for call in (lambda m: m(x), lambda m: m.decode(x), lambda m: m.decoder(x, x + 1), lambda m: m.decode(x)):
        torch.testing.assert_close(call(coder), call(eager))
    assert (aotc.stats(coder)["calls"], aotc.stats(coder)["fallbacks"]) == ({"dynamic": 4}, {})
    with pytest.warns(UserWarning, match="lacks calls that .* with other options"):
        recorded(coder, tmp_path, lambda: coder.encoder(x), batch_sizes=[2])


def test_an_exception_or_no_call_builds_nothing(tmp_path):
    pipe = Pipe()
    with pytest.raises(ZeroDivisionError):
        recorded(pipe, tmp_path, lambda: (pipe(rand(2, 6)), 1 / 0))
    assert not any("forward" in vars(module) for module in pipe.coder.modules())
    with pytest.raises(aotc.UsageError, match="no forward of Pipe or of its modules was called"):
        recorded(pipe, tmp_path, lambda: None)
    with pytest.raises(aotc.UsageError, match="being recorded already"):
        recorded(pipe, tmp_path, lambda: recorded(pipe.coder, tmp_path, lambda: None))
    with pytest.raises(aotc.UsageError, match="holds no module"):
        recorded({"a": [1]}, tmp_path, lambda: None)
    with pytest.raises(aotc.BuildError, match="unused is in training mode"):
        recorded(pipe, tmp_path, lambda: pipe.unused(rand(2, 6).double()))
    with pytest.raises(aotc.UsageError, match="empty list"):
        aotc.build(pipe.coder, [], cache_dir=tmp_path)
    with pytest.raises(aotc.UsageError, match=r"aotc\.record"):
        aotc.build(pipe, (rand(2, 6),), cache_dir=tmp_path)
    assert not Store(tmp_path).keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": {"y": [1]}}, "dynamic names y"),
        ({"dynamic": {"shift": [0]}}, "dynamic names shift"),
        ({"dynamic": {"x[0]": [0]}}, r"dynamic names x\[0\]"),
        ({"eager": ["Blok"]}, "eager names Blok(.|\n)*did you mean Block"),
        ({"compilable": ["Conv2d"]}, "compilable names Conv2d"),
        ({"cuts": ["gelu"]}, "cuts names gelu"),
        ({"no_cuts": ["relu"]}, "no_cuts names relu"),
        ({"quantize": "int8"}, "leave out quantize"),
        ({"trust_remote_code": True}, "trust_remote_code is for"),
        ({"levle": 1}, "did you mean level"),
    ],
)
def test_an_option_that_has_no_effect_is_an_error(options, message, tmp_path):
    block = Block().eval()
    with pytest.raises(aotc.UsageError, match=message):
        recorded(block, tmp_path, lambda: block(rand(2, 6)), **options)


def test_so_is_such_an_option_of_attach(tmp_path):
    with pytest.raises(aotc.UsageError, match="leave out attention"):
        aotc.attach(Block(), cache_dir=tmp_path, attention="paged")
    with pytest.raises(aotc.UsageError, match="does not move it to cuda"):
        aotc.attach(Block(), cache_dir=tmp_path, device="cuda")


def test_few_calls_are_kept_of_many_and_none_keeps_the_data_behind_a_view():
    block, data = Block().eval(), rand(5000, 6)
    with torch.no_grad(), Recorder(block) as recorder:
        for start in range(50):
            block(data[start : start + 2])
        (call,) = recorder.calls
        for rows in range(1, 1000):
            block(data[:rows])
    assert (call.count, call.args[0].untyped_storage().nbytes()) == (50, 2 * 6 * 4)
    assert MOST_ALIKE < len(recorder.calls) < MOST_ALIKE + 10
    assert sum(call.count for call in recorder.calls) == 1049


def test_a_repeat_leaves_nothing_behind_even_for_the_collector():
    pipe, left = Pipe(), []
    gc.disable()
    try:
        with Recorder(pipe):
            for _ in range(3):
                x = rand(2, 6)
                left += [weakref.ref(x), weakref.ref(pipe(x))]
            assert [each() for each in left[2:4]] == [None, None]
    finally:
        gc.enable()


def test_more_calls_are_kept_if_their_strings_differ():
    module, x = with_forward(lambda self, x, task: x), rand(2, 6)
    with Recorder(module) as recorder:
        for number in range(200):
            module(x, f"task {number}")
    assert (len(recorder.calls), recorder.passed_over) == (MOST_TEXTS, 200 - MOST_TEXTS)


def test_work_outside_a_forward_counts_if_a_method_or_a_hook_does_it():
    coder, x = Coder().eval(), rand(4, 6)
    coder.encoder.register_forward_hook(lambda module, args, result: result + 1)
    with Recorder(coder) as recorder:
        coder.load_state_dict(coder.state_dict())
        coder.decode(coder.encoder(x @ x.T @ x))
    assert recorder.methods == {"encoder.__call__": 24, "Coder.decode": 288}


def test_a_call_is_kept_if_its_data_leads_to_another_module(tmp_path):
    class Router(Coder):
        def forward(self, x):
            return (self.encoder, self.decoder)[len(str(x.sum().item())) > 3](x)

    router = Router().eval()
    built = recorded(
        router, tmp_path, lambda: [router(torch.full((2, 6), value)) for value in (0.0, 0.0, 9.0)]
    )
    assert plans.places(built.outcome) == [["encoder", "decoder"]]


def test_a_call_is_kept_if_its_data_makes_it_call_a_module_in_another_way():
    class Masking(Coder):
        def forward(self, x):
            return self.encoder(x, x if x.any() else None)

    module = Masking().eval()
    with Recorder(module) as recorder:
        for value in (0.0, 0.0, 1.0, 2.0):
            module(torch.full((2, 6), value))
    assert [call.args[0][0, 0] for call in recorder.calls] == [0, 1]


def test_a_bundle_holds_nothing_of_a_call_that_python_took_apart(tmp_path):
    def forward(self, ids, text):
        print(end="")
        return self.up(torch.tensor([[float(ids[0] + len(text))] * 6]))

    module = with_forward(forward)
    recorded(module, tmp_path, lambda: module([987654321], "a secret"))
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"Linear" in stored and b"987654321" not in stored and b"secret" not in stored


def test_random_numbers_writes_and_state_replay_and_are_left_as_the_real_calls_left_them(tmp_path):
    def forward(self, x):
        self.total.add_(x.mul_(2).sum())
        return self.up(x) + torch.randn_like(x) + self.total

    module, x, after = with_forward(forward, total=torch.zeros(())), torch.ones(2, 6), []
    built = recorded(module, tmp_path, lambda: after.extend([module(x), module(x), torch.get_rng_state()]))
    assert built.outcome.notes[-1] == "replayed 1 distinct call, within 0 of eager"
    assert (module.total.item(), x[0, 0].item()) == (72, 4) and torch.equal(after[2], torch.get_rng_state())


def test_what_a_first_call_sets_up_is_not_taken_for_granted(tmp_path):
    def forward(self, x):
        if "gain" not in vars(self):
            self.gain = torch.arange(6.0)
        return self.up(x) * self.gain

    module = with_forward(forward)
    recorded(module, tmp_path, lambda: [module(rand(2, 6)) for _ in range(2)])
    assert "gain" in vars(module)
    fresh = aotc.attach(with_forward(forward), cache_dir=tmp_path)
    fresh(rand(3, 6))
    assert aotc.stats(fresh)["calls"] == {"dynamic": 1}


def test_what_is_set_up_only_once_in_a_process_does_not_stop_a_recording(tmp_path):
    table = {}
    set_up = functools.cache(lambda: table.update(gain=2))

    def forward(self, x):
        set_up()
        return self.up(x) * table["gain"]

    module = with_forward(forward)
    built = recorded(module, tmp_path, lambda: module(rand(2, 6)))
    assert built.outcome.notes[-1].startswith("replayed 1 distinct call") and table == {"gain": 2}


def test_the_replay_fails_where_production_would_and_keeps_no_bundle(tmp_path, monkeypatch):
    module, x = with_forward(lambda self, x: self.up(x) * self.gain * x.is_contiguous()), rand(4, 6)
    module.gain = 1

    def changes_it():
        module(x)
        module.gain += 1
        module(x)

    with pytest.raises(aotc.CacheMiss, match=r"would be refused: .* self\.gain"):
        recorded(module, tmp_path, changes_it)
    with pytest.raises(aotc.InputMismatch, match="would be refused: x requires grad"):
        recorded(module, tmp_path, lambda: module(x.clone().requires_grad_()))
    with pytest.raises(aotc.BuildError, match="would run eagerly"):
        recorded(module, tmp_path, lambda: module(rand(4, 12)[:, :6]))
    with pytest.raises(aotc.BuildError, match="gradients on"):
        recorded(module, tmp_path, lambda: module(x).sum().backward())
    with pytest.raises(aotc.BuildError, match="autocast on"):
        recorded(module, tmp_path, torch.autocast("cpu")(lambda: module(x)))
    right = PieceRunner.__call__
    monkeypatch.setattr(PieceRunner, "__call__", lambda *args: [each * 1.01 for each in right(*args)])
    with pytest.raises(aotc.BuildError, match=r"the result differs from eager's by 0\.0"):
        recorded(module, tmp_path, lambda: module(x))
    assert not Store(tmp_path).keys()


def test_a_result_that_eager_does_not_repeat_is_no_fault(tmp_path):
    module = with_forward(lambda self, x: (self.up(x), time.perf_counter_ns()))
    notes = recorded(module, tmp_path, lambda: module(rand(2, 6))).outcome.notes
    assert "the result[1] of Own is too unsteady in eager to be compared" in notes


def test_a_forward_that_asks_for_the_grad_mode_is_served_in_each_mode_that_was_recorded(tmp_path):
    module, x = with_forward(lambda self, x: self.up(x) * (2 if torch.is_grad_enabled() else 3)), rand(2, 6)
    eager = copy.deepcopy(module)
    recorded(module, tmp_path, lambda: module(x))
    aotc.attach(module, cache_dir=tmp_path)
    for mode in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(module(x), eager(x))
    assert aotc.stats(module)["calls"] == {"dynamic": 3}


def test_a_holder_can_build_on_a_miss(tmp_path):
    pipe, x = Pipe(), rand(4, 6)
    with warnings.catch_warnings(action="ignore"):
        aotc.attach(pipe, cache_dir=tmp_path, on_miss="build", level=0)
        expected = pipe(x)
    torch.testing.assert_close(pipe(x), expected)
    assert aotc.stats(pipe)["calls"] == {"dynamic": 2}
