finding: {file: ds_config.json, line_has: "\"stage\""}
replay: {ranks: 1}
bad: {prints: "stage: 2"}
good: {prints: "stage: 3"}
