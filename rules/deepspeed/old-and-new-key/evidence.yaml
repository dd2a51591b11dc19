finding: {file: ds_config.json, line_has: "cpu_offload"}
replay: {ranks: 1}
bad: {raises: "Cannot provide deprecated parameter"}
good: {prints: "finished"}
