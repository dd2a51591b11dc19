finding: {file: train.py, line_has: "save_model"}
replay: {ranks: 1}
bad: {prints: "written: False"}
good: {prints: "written: True"}
