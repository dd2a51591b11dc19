finding: {file: train.py, line_has: "evaluate"}
replay: {ranks: 1}
bad: {raises: "ZeRO inference only makes sense"}
good: {prints: "finished"}
