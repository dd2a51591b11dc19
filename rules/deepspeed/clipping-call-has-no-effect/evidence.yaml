finding: {file: train.py, line_has: "def configure_gradient"}
bad: {prints: "clipping: 0.0"}
good: {prints: "clipping: 0.5"}
