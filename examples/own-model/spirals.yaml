# zdoctor train examples/own-model/spirals.yaml --cpu 2
# zdoctor predict runs/spirals --config examples/own-model/spirals.yaml --cpu 2
zdoctor: 1
steps: 300

model:
  factory: spirals:classifier
  arguments: {width: 64}
  loss: spirals:loss
  predict: spirals:classify

data:
  factory: spirals:points
  arguments: {count: 2000, seed: 0}
  global_batch: 64
  micro_batch: 32

validation:
  factory: spirals:points
  arguments: {count: 200, seed: 1}
  every: 25

optimizer:
  lr: 1e-2

callbacks:
  spirals:StopWhenFlat: {patience: 2}

deepspeed:              # or the path of a JSON file
  zero_optimization: {stage: 2}
