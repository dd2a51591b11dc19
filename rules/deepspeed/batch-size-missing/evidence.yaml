finding: {file: ds_config.json, line_has: "{"}
replay: {ranks: 1}
bad: {raises: "Either train_batch_size or"}
good: {prints: "finished"}
