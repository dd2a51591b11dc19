finding: {file: ds_config.json, line_has: "WarmupLR"}
check: {target: ["deepspeed==0.16.9"]}
not_run: it holds only for releases before the installed one; WarmupLR's signature in 0.16.9 shows the default
