finding: {file: train.py, line_has: "max_grad_norm"}
replay: {ranks: 1}
bad: {prints: "clipping: 1.0"}
good: {prints: "clipping: 0.3"}
