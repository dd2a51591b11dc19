# ZeRO-3 as large models are fine-tuned: bf16, and one sample at a time on each rank.
#   zdoctor probe probes/zero3-bf16.yaml --gpus 8
zdoctor: 1
strategy: zero3
precision: bf16
model: {layers: 1}
data: {global_batch: 8, micro_batch: 1}
