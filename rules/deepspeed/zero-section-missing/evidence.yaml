finding: {file: ds_config.json, line_has: "{"}
replay: {ranks: 1}
bad: {raises: "Please specify the ZeRO optimization config"}
good: {prints: "finished"}
