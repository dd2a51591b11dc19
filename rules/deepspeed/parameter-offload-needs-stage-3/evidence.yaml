finding: {file: ds_config.json, line_has: "offload_param"}
replay: {ranks: 1}
bad: {prints: "parameters offloaded: False"}
good: {prints: "parameters offloaded: True"}
