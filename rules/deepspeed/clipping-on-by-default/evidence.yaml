finding: {file: ds_config.json, line_has: "{"}
replay: {ranks: 1}
bad: {prints: "clipping: 1.0"}
good: {prints: "clipping: 0.0"}
