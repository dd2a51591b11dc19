finding: {file: train.py, line_has: "import AdamW"}
replay: {ranks: 1}
bad: {raises: "cannot import name 'AdamW'"}
good: {prints: "finished"}
