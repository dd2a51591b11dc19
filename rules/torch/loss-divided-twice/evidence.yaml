finding: {file: train.py, line_has: "loss /"}
replay: {ranks: 1}
bad: {prints: "gradient: 0.25"}
good: {prints: "gradient: 0.5"}
