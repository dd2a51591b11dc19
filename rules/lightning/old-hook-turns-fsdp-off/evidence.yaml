finding: {file: train.py, line_has: "configure_sharded_model"}
bad: {prints: "wrapped in FSDP: False"}
good: {prints: "wrapped in FSDP: True"}
