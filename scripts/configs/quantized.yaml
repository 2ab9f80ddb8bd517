# The `quantization_config` that `steps.py --stored-as NAME` adds to a model's config.
fp8-blocks: {quant_method: fp8, activation_scheme: dynamic, weight_block_size: [128, 128]}
fp8-dynamic:
  quant_method: compressed-tensors
  format: float-quantized
  quantization_status: compressed
  ignore: [lm_head]
  config_groups:
    all:
      targets: [Linear]
      weights: {type: float, num_bits: 8, strategy: channel, symmetric: true, dynamic: false}
      input_activations: {type: float, num_bits: 8, strategy: token, symmetric: true, dynamic: true}
fp8-static: {quant_method: modelopt, quant_algo: FP8, ignore: [lm_head]}
awq: {quant_method: awq, bits: 4, group_size: 128, zero_point: true, version: gemm}
gptq-act-order: {quant_method: gptq, bits: 4, group_size: 128, sym: true, desc_act: true}
nvfp4: {quant_method: modelopt, quant_algo: NVFP4, group_size: 16, ignore: [lm_head]}
mxfp4:
  quant_method: compressed-tensors
  format: mxfp4-pack-quantized
  quantization_status: compressed
  ignore: [lm_head]
  config_groups:
    all:
      targets: [Linear]
      weights: {type: float, num_bits: 4, strategy: group, group_size: 32, symmetric: true, dynamic: false}
