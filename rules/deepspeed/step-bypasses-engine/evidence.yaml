finding: {file: train.py, line_has: "optimizer.step"}
replay: {ranks: 1}
bad: {prints: "updates: 0"}
good: {prints: "updates: 4"}
