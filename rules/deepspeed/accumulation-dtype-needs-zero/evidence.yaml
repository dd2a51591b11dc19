finding: {file: ds_config.json, line_has: "grad_accum"}
replay: {ranks: 1}
bad: {raises: "unsupported mix of model_dtype"}
good: {prints: "finished"}
