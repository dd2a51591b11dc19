finding: {file: train.py, line_has: "load_state_dict"}
replay: {ranks: 1}
bad: {raises: "Unexpected key(s)"}
good: {prints: "finished"}
