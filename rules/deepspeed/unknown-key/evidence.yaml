finding: {file: ds_config.json, line_has: "gradient_cliping"}
bad: {prints: "clipping: 1.0"}
good: {prints: "clipping: 0.25"}
