finding: {file: ds_config.json, line_has: "nvme"}
replay: {ranks: 1}
bad: {prints: "writes to disk: False"}
good: {prints: "optimizer offloaded: True"}
