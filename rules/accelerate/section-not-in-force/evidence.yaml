finding: {file: accelerate.yaml, line_has: "deepspeed_config"}
bad: {prints: "engine: DistributedDataParallel"}
good: {prints: "engine: DeepSpeedEngine"}
