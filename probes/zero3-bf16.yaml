# ZeRO-3 as large models are fine-tuned: bf16, one sample at a time, much accumulation.
#   zdoctor probe probes/zero3-bf16.yaml --gpus 8
zdoctor: 1
strategy: zero3
precision: bf16
model: {layers: 1}
data: {global_batch: 8, micro_batch: 1}
