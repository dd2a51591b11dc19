finding: {file: ds_config.json, line_has: "fp16"}
bad: {raises: "cannot be simultaneously enabled"}
good: {prints: "weights: torch.bfloat16"}
