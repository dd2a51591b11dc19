finding: {file: ds_config.json, line_has: "{"}
replay: {ranks: 1}
bad: {raises: "requires an optimizer"}
good: {prints: "finished"}
