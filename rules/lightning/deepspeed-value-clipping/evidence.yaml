finding: {file: train.py, line_has: "gradient_clip_algorithm"}
bad: {raises: "does not support clipping gradients by value"}
good: {prints: "stage: 2"}
