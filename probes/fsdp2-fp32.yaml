# FSDP2 with clipping that is active at every step, in fp32 so that small numerical bugs show.
#   zdoctor probe probes/fsdp2-fp32.yaml --gpus 8
zdoctor: 1
strategy: fsdp2
precision: fp32
optimizer: {clip_norm: 0.1}
