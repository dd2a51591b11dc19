finding: {file: ds_config.json, line_has: "WarmupCosineLR"}
replay: {ranks: 1}
bad: {raises: "total_num_steps"}
good: {prints: "finished"}
