# ZeRO-2 in fp16 with the optimizer on the host: the loss scale, pinned memory and the PCIe link.
#   zdoctor probe probes/zero2-fp16.yaml --gpus 8
zdoctor: 1
strategy: zero2
precision: fp16
offload: {optimizer: true}
