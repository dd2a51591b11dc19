finding: {file: ds_config.json, line_has: "\"optimizer\""}
bad: {prints: "lr: 1e-07"}
good: {prints: "lr: 0.01"}
