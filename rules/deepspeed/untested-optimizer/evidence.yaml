finding: {file: ds_config.json, line_has: "\"optimizer\""}
replay: {ranks: 1}
bad: {raises: "untested ZeRO Optimizer"}
good: {prints: "finished"}
