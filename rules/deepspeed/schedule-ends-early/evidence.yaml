finding: {file: train.py, line_has: "total_num_steps"}
bad: {prints: "lr: 0.0"}
good: {prints: "lr: 0.00125"}
