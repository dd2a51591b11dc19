finding: {file: ds_config.json, line_has: "enabled"}
bad: {prints: "Adam's steps: 5"}
good: {prints: "Adam's steps: 4"}
