finding: {file: train.py, line_has: "16-mixed"}
bad: {prints: "weights: torch.float16"}
good: {prints: "weights: torch.float32"}
