finding: {file: ds_config.json, line_has: "ratio"}
replay: {ranks: 1}
bad: {raises: "Partial offloading only supported"}
good: {prints: "finished"}
