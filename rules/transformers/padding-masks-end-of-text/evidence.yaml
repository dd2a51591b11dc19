finding: {file: train.py, line_has: "pad_token"}
replay: {ranks: 1}
bad: {prints: "labels: [[2, 3, -100]]"}
good: {prints: "labels: [[2, 3, 0]]"}
