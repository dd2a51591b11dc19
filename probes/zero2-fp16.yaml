# ZeRO-2 in fp16 with optimizer offload, to test loss scaling, pinned memory and the PCIe link.
#   zdoctor probe probes/zero2-fp16.yaml --gpus 8
zdoctor: 1
strategy: zero2
precision: fp16
offload: {optimizer: true}
