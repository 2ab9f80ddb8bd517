"""Each rewrite of torch's C++ changes what it must, and fails on code of a form that it does not know."""

import re
import textwrap

import pytest
from torch._inductor.codecache import CudaKernelParamCache

from aotc.compiler.backend import toolchain
from aotc.compiler.backend.compat import codegen, openmp, overlap, rewrites
from aotc.errors import BuildError

KERNEL = """extern "C" void kernel(const int64_t* ids)
{
    #pragma omp parallel
    {
        #pragma omp for
        for(int64_t x0=0; x0<n; x0+=1)
        {
            AOTI_TORCH_CHECK(ids[x0] < n, "index out of bounds: ids[x0] < n");
        }
    }
}
"""
WEIGHTS = ["arg1_1", "wrap(reinterpret(arg2_1, 1))", "buf3", "wrap(reinterpret(buf4, 1))", "arg1_1"]
WRAPPER = """static inline void launchKernel(CUfunction func) {}
static inline void call_row_products_0(const in_type& weight) {
    launchKernel(kernels_.row_products_0, grid_0);
}
""" + "".join(f"    call_row_products_0({weight}, arg0_1);\n" for weight in WEIGHTS)


def unknown(what):
    return pytest.raises(BuildError, match=f"a form that aotc does not know: it lacks .*{what}")


def test_the_interface_is_taken_out_of_a_wrapper():
    interface = textwrap.dedent(rewrites.interface_code()).strip()
    assert rewrites.replace_interface(f"a\n{interface}\nb", "ours") == "a\nours\nb"
    with unknown("C interface"):
        rewrites.replace_interface(interface[:-1], "ours")


def test_the_installed_header_loses_its_regex():
    header = (toolchain.torch_folder() / "include" / rewrites.MODEL_BASE).read_text()
    plain = rewrites.without_regex(header)
    assert "std::regex" not in plain and "device_str.find(':')" in plain
    with unknown("parse_device_str"):
        rewrites.without_regex(header.replace("parse_device_str", "parse_device"))
    assert rewrites.without_regex("// no parser") == "// no parser"


def test_a_check_in_a_threaded_loop_is_caught_and_thrown_again():
    code = openmp.catch_failed_checks(KERNEL)
    order = [code.index(part) for part in ("try {", "AOTI_TORCH_CHECK", "catch (...)", "failure.rethrow();")]
    assert order == sorted(order)


@pytest.mark.parametrize("absent", ["#pragma", "AOTI_TORCH_CHECK"])
def test_a_kernel_with_no_threads_or_no_check_stays_as_it_is(absent):
    kernel = "".join(line for line in KERNEL.splitlines(keepends=True) if absent not in line)
    assert openmp.catch_failed_checks(kernel) == kernel


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        ("AOTI_TORCH_CHECK", "REQUIRE", "TORCH_CHECK"),
        ("ids)\n{", "ids) {", "braces"),
        ("omp for", "omp loop", "omp for"),
    ],
)
def test_a_check_that_could_end_the_process_fails_the_build(old, new, what):
    with unknown(what):
        openmp.catch_failed_checks(KERNEL.replace(old, new))


def test_a_kernel_starts_early_only_after_another_of_its_piece_and_on_weights_that_are_an_input():
    code = overlap.launch_early(WRAPPER)
    flags = [line.split()[-1] for line in code.splitlines() if line.startswith("    starts_early =")]
    assert flags == ["false;", "true;", "false;", "false;", "true;"]
    assert "    launchWaitingKernel(starts_early, kernels_.row_products_0," in code


def test_settled_weights_may_be_read_early_by_the_first_kernel_too():
    code = overlap.launch_early(WRAPPER, is_settled=True)
    assert re.findall(r"starts_early = (\w+);", code) == ["true", "true", "false", "false", "true"]


@pytest.mark.parametrize("kernel", ["strip_products", "decode_attention"])
def test_a_kernel_that_waits_first_always_starts_early(kernel):
    code = overlap.launch_early(WRAPPER.replace("row_products", kernel))
    assert f"    launchWaitingKernel(true, kernels_.{kernel}_0," in code and "starts_early =" not in code


def test_a_kernel_of_inductor_starts_early_only_if_it_was_given_a_wait():
    wrapper = WRAPPER.replace("row_products", "triton_poi_fused_add")
    assert overlap.launch_early(wrapper) == wrapper
    assert "launchWaitingKernel(true, kernels_.triton_poi" in overlap.launch_early(wrapper, all_wait=True)


def test_a_kernel_of_inductor_waits_on_its_first_line():
    source = "@triton.jit\ndef helper(a):\n    pass\ndef Placeholder.KERNEL_NAME(x, n):\n    tl.load(x)\n"
    lines = overlap.waiting_first(source).splitlines()
    assert lines[:4] == source.splitlines()[:4] and lines[4] == "    tl.extra.cuda.gdc_wait()"
    with unknown("signature"):
        overlap.waiting_first(source.replace("(x, n)", "(\n    x, n\n)"))


def test_a_wrapper_with_no_kernel_of_a_linear_layer_stays_as_it_is():
    wrapper = WRAPPER.replace("row_products", "widen_weight")
    assert overlap.launch_early(wrapper) == wrapper


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        ("call_row", "run_row", "each call"),
        ("call_row_products_0(buf3", "TIMED(call_row_products_0(buf3", "each call"),
        ("static inline void launchKernel", "inline void launchKernel", "launchKernel"),
        ("kernels_.row", "kernels->row", "launchKernel"),
    ],
)
def test_a_launch_of_one_row_that_is_not_found_fails_the_build(old, new, what):
    with unknown(what):
        overlap.launch_early(WRAPPER.replace(old, new))


def test_the_gpu_kernels_that_a_wrapper_names_are_embedded(tmp_path, monkeypatch):
    (tmp_path / "cubin").write_bytes(b"code")
    compiled = {name: {"cubin_path": tmp_path / "cubin"} for name in ("used", "unused")}
    monkeypatch.setattr(CudaKernelParamCache, "cache", compiled)
    assert codegen.cubins("loadKernel(__used_start)") == {"__used": b"code"}
    with unknown("GPU kernels"):
        codegen.cubins("loadKernel(__used_begin)")
