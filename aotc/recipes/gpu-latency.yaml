# One request at a time on this machine's GPU, with autotuned kernels.
# To build where there is no GPU, add --target sm_90, and -O2 unless the cache has a bundle that was tuned.
target: cuda
dtype: bfloat16
batch_sizes: [1]
level: 3
