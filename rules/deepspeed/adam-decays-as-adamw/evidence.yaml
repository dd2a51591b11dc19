finding: {file: ds_config.json, line_has: "weight_decay"}
replay: {ranks: 1}
bad: {prints: "optimizer: AdamW"}
good: {prints: "optimizer: Adam"}
