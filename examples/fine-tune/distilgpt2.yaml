# zdoctor train examples/fine-tune/distilgpt2.yaml
# zdoctor predict runs/distilgpt2 --prompt $'Q: What does FSDP do?\nA:'
# zdoctor export runs/distilgpt2 --output tuned
zdoctor: 1
strategy: fsdp2
steps: 24

model:
  pretrained: distilbert/distilgpt2   # a name on the Hugging Face Hub, or a folder
  context: 64

data:
  path: train.jsonl                   # lines of "prompt" and "completion"; the prompt has no loss
  global_batch: 8
  micro_batch: 4

validation:
  path: validation.jsonl
  every: 8

optimizer:
  lr: 3e-4
  weight_decay_on: matrices

checkpoint:
  keep: 1
