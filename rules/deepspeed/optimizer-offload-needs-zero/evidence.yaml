finding: {file: ds_config.json, line_has: "offload_optimizer"}
replay: {ranks: 1}
bad: {prints: "optimizer offloaded: False"}
good: {prints: "optimizer offloaded: True"}
