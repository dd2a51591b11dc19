finding: {file: train.py, line_has: "(Stack())"}
bad: {prints: "units: 1"}
good: {prints: "units: 4"}
