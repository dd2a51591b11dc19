finding: {file: train.py, line_has: ".backward()"}
bad: {prints: "updates: 0"}
good: {prints: "updates: 2"}
