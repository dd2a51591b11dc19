finding: {file: train.py, line_has: "to_empty"}
replay: {ranks: 1}
bad: {prints: "usable: False"}
good: {prints: "usable: True"}
