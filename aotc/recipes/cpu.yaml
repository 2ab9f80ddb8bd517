# A few requests at a time on this machine's CPU.
# For an image that must run on any recent x86 server, add --target x86-64-v3.
target: cpu
dtype: float32
batch_sizes: [1, 2, 4]
level: 2
