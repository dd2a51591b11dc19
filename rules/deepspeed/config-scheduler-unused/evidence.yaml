finding: {file: ds_config.json, line_has: "WarmupLR"}
replay: {ranks: 1}
bad: {prints: "scheduler: StepLR"}
good: {prints: "scheduler: StepLR"}
