finding: {file: train.py, line_has: "use_peft"}
replay: {ranks: 1}
bad: {prints: "all weights train: True"}
good: {prints: "all weights train: False"}
