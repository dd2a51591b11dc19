finding: {file: train.py, line_has: "gradient_clip_val"}
bad: {prints: "clipping: 0.0"}
good: {prints: "clipping: 0.5"}
