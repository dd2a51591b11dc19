finding: {file: ds_config.json, line_has: "\"auto\""}
replay: {ranks: 1}
bad: {prints: "stage: 0"}
good: {prints: "stage: 2"}
