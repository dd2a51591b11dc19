finding: {file: ds_config.json, line_has: "round_robin_gradients"}
requires: ["deepspeed>=0.16"]
bad: {prints: "the fp32 copies match: False"}
good: {prints: "the fp32 copies match: True"}
