"""Pipeline stages, alone and with tensor parallelism, against transformers."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
import transformers

import aotc
from tests.support.decoders import greedy
from tests.support.passes import ANSWERS, assert_as_eager, build, programs, save_model
from tests.support.processes import ROOT, aotc_command, run_ranks

LAYERS = 3
CASES = {
    "llama": {},
    "gpt2": {},
    "gemma3_text": dict(layer_types=["full_attention", "full_attention", "sliding_attention"]),
    "mixtral": {},
}
ALIKE = [[*range(3, 32), last] for last in (40, 50, 60)]
SERVE = """
    result = {}
    for kind in given["kinds"]:
        folder, options = f"{given['root']}/{kind}", {"cache_dir": f"{given['root']}/cache", **given["split"]}
        model = aotc.load(folder, device="cpu", **options)
        try:
            takes_gaps = bool(model([[4, 5, 6]], [[1, 0, 1]]))
        except aotc.InputMismatch:
            takes_gaps = False
        sampled = model.generate([4, 5], 8, temperature=1.0, ignore_eos=True)
        result[kind] = answers(model) | {"sites": len(model.sites), "sampled": sampled, "gaps": takes_gaps}
        size = 4 * 16 * model._backbone.token_bytes
        small = aotc.load(folder, device="cpu", kv_cache_bytes=size, **options)
        result[kind]["crowded"] = small.generate(given["alike"], 6, ignore_eos=True)
        result[kind]["usage"] = vars(small.usage())
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("pipelines")


@pytest.fixture(scope="module")
def models(root):
    return {
        kind: save_model(root / kind, kind, num_hidden_layers=LAYERS, **more) for kind, more in CASES.items()
    }


@pytest.mark.parametrize(
    ("tp", "pp", "kinds", "layers"),
    [(1, 2, list(CASES), [2, 1]), (2, 2, ["llama"], [2, 2, 1, 1]), (1, 3, ["llama"], [1, 1, 1])],
)
def test_every_rank_gets_the_results_of_transformers(tp, pp, kinds, layers, root, models):
    for kind in kinds:
        build(root / kind, root / "cache", tp=tp, pp=pp)
    given = {"root": root, "kinds": kinds, "split": {"tp": tp, "pp": pp}, "alike": ALIKE}
    ranks = run_ranks(tp * pp, ANSWERS + SERVE, given)
    for kind in kinds:
        assert_as_eager(ranks[0][kind], models[kind])
        assert ranks[0][kind]["crowded"] == [greedy(models[kind], ids, 6) for ids in ALIKE]
        assert ranks[0][kind]["usage"]["preemptions"] and ranks[0][kind]["usage"]["cached_tokens"]
        # Only the last stage has a window, and every stage must refuse what that cannot honour.
        assert ranks[0][kind]["gaps"] == (kind != "gemma3_text")
        assert [rank[kind].pop("sites") for rank in ranks] == layers
        assert all(rank[kind] == ranks[0][kind] for rank in ranks)


def test_a_stage_reads_only_its_own_weights(root, models):
    stages = programs(root / "cache", build(root / "llama", root / "cache", pp=2).manifest)
    first, last = ({w.name for w in stage.weights.values() if not w.stored} for stage in stages)
    names = {name for name, _ in models["llama"].named_parameters()}
    early = ("model.embed_tokens.", "model.layers.0.", "model.layers.1.")
    assert first == {name for name in names if name.startswith(early)} and last == names - first


def test_only_the_hidden_state_and_the_logits_pass_between_stages(root, models):
    stages = programs(root / "cache", build(root / "gemma3_text", root / "cache", pp=2).manifest)
    steps = [step for stage in stages for step in stage.variants[0].steps]
    assert [step.args[0][-1] for step in steps if "receive" in getattr(step, "op", "")] == [101, 48]


def test_more_stages_than_layers_are_refused(root, models):
    with pytest.raises(aotc.BuildError, match="3 layers, too few for 4 pipeline stages"):
        build(root / "llama", root / "cache", pp=LAYERS + 1)


@pytest.fixture
def hosts():
    """Two network namespaces, joined by one link and to nothing else: their names and addresses."""
    if not shutil.which("ip"):
        pytest.skip("needs the ip command, from iproute2")
    addresses = {f"aotc-{os.getpid()}-{number}": f"10.77.0.{number}" for number in (1, 2)}
    one, other = addresses

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True, text=True, check=True)

    with contextlib.ExitStack() as stack:
        try:
            for name in addresses:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {one} link add name wire type veth peer name wire netns {other}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        for name, address in addresses.items():
            for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {words}")
        yield addresses


def test_stages_run_on_two_hosts_under_torchrun(hosts, root, models, tmp_path):
    build(root / "llama", root / "cache", pp=2)
    script = "import json, sys, torch, aotc\ngiven = json.loads(sys.argv[1])\n"
    (tmp_path / "serve.py").write_text(f"{script}{textwrap.dedent(ANSWERS + SERVE)}print(json.dumps(result))")
    given = json.dumps({"root": str(root), "kinds": ["llama"], "split": {}, "alike": ALIKE})
    env = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "wire"}
    launchers = []
    for node, name in enumerate(hosts):
        torchrun = (
            f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr {min(hosts.values())}"
        )
        command = [
            "ip",
            "netns",
            "exec",
            name,
            sys.executable,
            *torchrun.split(),
            tmp_path / "serve.py",
            given,
        ]
        launchers.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
    try:
        outputs = [launcher.communicate(timeout=300)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    results = [json.loads(output.splitlines()[-1])["llama"] for output in outputs]
    assert [result["sites"] for result in results] == [2, 1]
    for result in results:
        assert_as_eager(result, models["llama"])


@pytest.mark.hub
def test_the_run_command_starts_the_stages_of_smollm2(tmp_path):
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
    build(name, tmp_path, pp=2)
    flags = ["--pp", 2, "--prompt", prompt, "--max-new-tokens", 6, "--cache-dir", tmp_path, "--json"]
    done = aotc_command("run", "--model", name, *flags, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    eager = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(prompt).input_ids
    assert json.loads(done.stdout)["token_ids"] == greedy(eager, ids, 6)
