finding: {file: ds_config.json, line_has: "WarmupLR"}
check: {target: ["deepspeed==0.16.9"]}
not_run: it applies only to DeepSpeed versions older than the installed one; the signature of WarmupLR in 0.16.9 shows the default
