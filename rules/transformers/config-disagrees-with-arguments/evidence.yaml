finding: {file: ds_config.json, line_has: "gradient_clipping"}
replay: {ranks: 1}
bad: {raises: "mismatch TrainingArguments values"}
good: {prints: "finished"}
