# zdoctor train examples/tiny-gpt.yaml --cpu 2 --strategy zero2
zdoctor: 1            # the version of the config format
strategy: ddp
precision: fp32
steps: 100
seed: 0

model:
  layers: 2
  width: 64
  heads: 4
  context: 32         # the sequence length, in bytes

data:
  path: null          # any text file; null is a short English story that ships with zdoctor
  global_batch: 16    # fixed, so the loss curve is the same on 1, 2 or 4 ranks
  micro_batch: 4

optimizer:
  lr: 2e-3
  weight_decay: 0.01
  warmup_steps: 5
  clip_norm: 1.0

checkpoint:
  every: 25
  keep: 2
