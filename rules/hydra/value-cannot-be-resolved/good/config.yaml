steps: 1
trainer:
  _target_: lightning.Trainer
  devices: 2
  strategy: ddp
  max_steps: ${steps}
