finding: {file: ds_config.json, line_has: "StepLR"}
replay: {ranks: 1}
bad: {raises: "is not an Optimizer"}
good: {prints: "finished"}
