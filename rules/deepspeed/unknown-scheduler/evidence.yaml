finding: {file: ds_config.json, line_has: "WarmUpLR"}
replay: {ranks: 1}
bad: {raises: "does not recognize LR scheduler"}
good: {prints: "finished"}
