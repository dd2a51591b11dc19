finding: {file: train.py, line_has: "load_state_dict"}
bad: {prints: "same on all ranks: False"}
good: {prints: "same on all ranks: True"}
