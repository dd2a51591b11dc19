finding: {file: ds_config.json, line_has: "warmup_num_steps"}
replay: {ranks: 1}
bad: {raises: "must be a positive integer"}
good: {prints: "finished"}
