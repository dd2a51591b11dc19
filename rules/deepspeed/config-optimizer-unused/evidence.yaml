finding: {file: ds_config.json, line_has: "\"optimizer\""}
replay: {ranks: 1}
bad: {prints: "lr: 0.0001"}
good: {prints: "lr: 0.0001"}
