# Six builds. A list of models, targets, dtypes or rank counts means one build for each.
builds:
  - models: [HuggingFaceTB/SmolLM2-135M-Instruct, distilbert/distilgpt2]
    targets: [x86-64-v3, x86-64-v4]
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    target: sm_90
    dtype: bfloat16
    tp: [1, 2]
    batch_sizes: [1, 8, 32]
