finding: {file: ds_config.json, line_has: "bf16"}
replay: {ranks: 1}
bad: {prints: "weights: torch.float32"}
good: {prints: "weights: torch.bfloat16"}
