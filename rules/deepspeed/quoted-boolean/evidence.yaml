finding: {file: ds_config.json, line_has: "\"false\""}
replay: {ranks: 1}
bad: {prints: "prescales: True"}
good: {prints: "prescales: False"}
