finding: {file: ds_config.json, line_has: "},"}
bad: {raises: "JSONDecodeError"}
good: {prints: "stage: 2"}
