finding: {file: train.py, line_has: "engine.step"}
replay: {ranks: 1}
bad: {prints: "updates: 2"}
good: {prints: "updates: 4"}
