"""aotc's C++ kernels, and what only a build for a CPU needs."""
