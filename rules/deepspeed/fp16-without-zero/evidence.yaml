finding: {file: ds_config.json, line_has: "fp16"}
replay: {ranks: 1}
bad: {prints: "learns: False"}
good: {prints: "learns: True"}
