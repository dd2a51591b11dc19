finding: {file: train.py, line_has: "save_16bit"}
replay: {ranks: 1}
bad: {prints: "written: False"}
good: {prints: "written: True"}
