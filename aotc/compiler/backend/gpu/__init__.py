"""aotc's Triton kernels, and what only a build for a GPU needs."""
