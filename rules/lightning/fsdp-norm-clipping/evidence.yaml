finding: {file: train.py, line_has: "gradient_clip_val"}
bad: {raises: "is currently not supported for `FSDPPrecision`"}
good: {prints: "lr: 0.01"}
