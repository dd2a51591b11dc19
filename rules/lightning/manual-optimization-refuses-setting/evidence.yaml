finding: {file: train.py, line_has: "gradient_clip_val"}
bad: {raises: "not supported for manual optimization"}
good: {prints: "finished"}
