finding: {file: ds_config.json, line_has: "max_grad_norm"}
replay: {ranks: 1}
bad: {raises: "not supported as an optimizer parameter"}
good: {prints: "clipping: 0.5"}
