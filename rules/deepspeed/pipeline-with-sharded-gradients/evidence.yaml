finding: {file: ds_config.json, line_has: "stage"}
replay: {ranks: 1}
bad: {raises: "incompatible with pipeline parallelism"}
good: {prints: "finished"}
