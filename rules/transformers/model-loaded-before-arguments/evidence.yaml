finding: {file: train.py, line_has: "from_pretrained"}
replay: {ranks: 1}
bad: {prints: "sharded as it loads: False"}
good: {prints: "sharded as it loads: True"}
