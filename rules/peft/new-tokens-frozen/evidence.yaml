finding: {file: train.py, line_has: "add_tokens"}
replay: {ranks: 1}
bad: {prints: "the new token was trained: False"}
good: {prints: "the new token was trained: True"}
