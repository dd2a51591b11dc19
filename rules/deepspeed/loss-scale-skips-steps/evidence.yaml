finding: {file: train.py, line_has: "initial_scale_power"}
bad: {prints: "skipped steps: 18"}
good: {prints: "skipped steps: 2"}
