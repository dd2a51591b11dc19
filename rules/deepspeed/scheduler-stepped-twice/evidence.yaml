finding: {file: train.py, line_has: "schedule.step"}
replay: {ranks: 1}
bad: {prints: "scheduler steps in 4 updates: 8"}
good: {prints: "scheduler steps in 4 updates: 4"}
