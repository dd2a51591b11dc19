finding: {file: ds_config.json, line_has: "activation_checkpointing"}
replay: {ranks: 1}
bad: {prints: "forward passes in 4 steps: 4"}
good: {prints: "forward passes in 4 steps: 8"}
