finding: {file: ds_config.json, line_has: "\"optimizer\""}
replay: {ranks: 1}
bad: {prints: "decays: [0.1]"}
good: {prints: "decays: [0.1, 0.0]"}
