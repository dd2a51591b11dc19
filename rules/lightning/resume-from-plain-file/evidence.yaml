finding: {file: train.py, line_has: "ckpt_path"}
bad: {raises: "not a valid DeepSpeed checkpoint"}
good: {prints: "finished"}
