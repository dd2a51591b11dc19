finding: {file: ds_config.json, line_has: "warmup_max_lr"}
bad: {prints: "lr: 3e-05"}
good: {prints: "lr: 0.01"}
