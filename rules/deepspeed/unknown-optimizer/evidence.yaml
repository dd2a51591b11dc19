finding: {file: ds_config.json, line_has: "sgd"}
replay: {ranks: 1}
bad: {raises: "not a supported DeepSpeed Optimizer"}
good: {prints: "finished"}
