finding: {file: train.py, line_has: "p.grad"}
replay: {ranks: 1}
bad: {prints: "has gradients: False"}
good: {prints: "has gradients: True"}
