finding: {file: ds_config.json, line_has: "\"optimizer\""}
replay: {ranks: 1}
bad: {prints: "lr: 0.001"}
good: {prints: "lr: 1e-05"}
