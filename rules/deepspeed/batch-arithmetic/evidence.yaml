finding: {file: ds_config.json, line_has: "train_batch_size"}
bad: {raises: "Check batch related parameters"}
good: {prints: "clipping: 1.0"}
