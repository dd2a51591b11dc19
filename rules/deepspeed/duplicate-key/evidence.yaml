finding: {file: ds_config.json, line_has: "0.5"}
bad: {raises: "Duplicate keys in DeepSpeed config"}
good: {prints: "clipping: 0.5"}
