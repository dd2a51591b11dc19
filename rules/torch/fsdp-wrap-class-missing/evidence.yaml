finding: {file: train.py, line_has: "auto_wrap_policy"}
bad: {prints: "units: 1"}
good: {prints: "units: 4"}
