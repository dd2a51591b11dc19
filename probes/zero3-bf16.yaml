# ZeRO-3 with typical settings for fine-tuning a large model: bf16 and a micro-batch size of 1.
#   zdoctor probe probes/zero3-bf16.yaml --gpus 8
zdoctor: 1
strategy: zero3
precision: bf16
model: {layers: 1}
data: {global_batch: 8, micro_batch: 1}
