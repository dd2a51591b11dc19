finding: {file: ds_config.json, line_has: "gradient_accumulation_steps"}
bad: {raises: "Do not set `gradient_accumulation_steps`"}
good: {prints: "stage: 2"}
