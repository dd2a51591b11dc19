finding: {file: ds_config.json, line_has: "sparse_gradients"}
bad: {raises: "has been removed"}
good: {prints: "clipping: 1.0"}
