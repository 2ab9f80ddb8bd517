"""Makes the results of torch's own kernels have the strides that Inductor expected.

Inductor predicts those strides and indexes by its prediction. A kernel such as a convolution chooses them
when it runs, from the sizes and the machine's libraries, and a wrong prediction would give wrong numbers.
"""

from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

from aotc.compat.patches import Patch, value

CODE = """
inline void expect_strides(torch::aot_inductor::RAIIAtenTensorHandle& tensor, std::vector<int64_t> expected) {
    int64_t rank, numel;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_numel(tensor, &numel));
    if (numel <= 1) return;
    if (rank != int64_t(expected.size())) throw std::runtime_error("a result has an unexpected rank");
    const int64_t *sizes = tensor.sizes(), *strides = tensor.strides();
    bool differs = false;
    for (int64_t d = 0; d < rank; d++) differs |= sizes[d] > 1 && strides[d] != expected[d];
    if (!differs) return;

    int32_t dtype, device, index;
    AtenTensorHandle handle;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &device));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor, &index));
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch_empty_strided(rank, sizes, expected.data(), dtype, device, index, &handle));
    torch::aot_inductor::RAIIAtenTensorHandle copy(handle);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, tensor, 0));
    tensor = std::move(copy);
}
"""


def _expect_strides(result: ir.ExternKernel, wrapper: PythonWrapperCodegen) -> None:
    strides = ", ".join(cexpr(stride) for stride in result.get_stride())
    # A view of an input has the strides that follow from the input's, and must stay a view.
    if strides and not result.get_inputs_that_alias_output():
        wrapper.writeline(f"expect_strides({result.get_name()}, {{{strides}}});")


PATCHES = (
    Patch(
        "torch._inductor.ir:ExternKernel.codegen_size_asserts",
        "where a Python wrapper would assert a result's strides, a C++ one must call the function in `CODE`",
        value(_expect_strides),
    ),
)
