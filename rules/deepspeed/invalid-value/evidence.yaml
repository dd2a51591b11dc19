finding: {file: ds_config.json, line_has: "stage"}
bad: {raises: "Input should be 0, 1, 2"}
good: {prints: "clipping: 1.0"}
