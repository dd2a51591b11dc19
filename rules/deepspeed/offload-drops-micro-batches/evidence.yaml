finding: {file: ds_config.json, line_has: "offload_optimizer"}
requires: ["deepspeed>=0.15.2,<0.19"]
check: {target: ["deepspeed==0.16.7"]}
bad: {prints: "micro-batches that counted: [1, 0, 0, 1]"}
good: {prints: "micro-batches that counted: [1, 1, 1, 1]"}
