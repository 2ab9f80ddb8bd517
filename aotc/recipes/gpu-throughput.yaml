# Many requests at once on this machine's GPU.
# To build where there is no GPU, add --target sm_90.
target: cuda
dtype: bfloat16
batch_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256]
level: 2
