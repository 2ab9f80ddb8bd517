"""The step with which Inductor's kernels merge the moments of two parts of a row."""

import triton
import triton.language as tl


@triton.jit
def merge_moments(mean, squares, count, other_mean, other_squares, other_count):
    total, gap = count + other_count, other_mean - mean
    share = tl.where(total > 0, other_count / total, 0.0)
    # If a part is empty, this order gives 0 even where the square of the gap overflows.
    return mean + gap * share, squares + other_squares + gap * (count * share) * gap, total
