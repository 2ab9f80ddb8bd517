"""Compiles pieces and Triton kernels to shared objects, with AOTInductor, in worker processes."""
