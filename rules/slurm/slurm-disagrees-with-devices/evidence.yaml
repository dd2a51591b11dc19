finding: {file: train.py, line_has: "devices=4"}
replay: {ranks: 2}
bad: {raises: "does not match"}
good: {prints: "finished"}
