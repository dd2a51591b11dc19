finding: {file: train.py, line_has: "warmup_steps"}
replay: {ranks: 1}
bad: {prints: "highest rate: 3e-05"}
good: {prints: "highest rate: 0.001"}
