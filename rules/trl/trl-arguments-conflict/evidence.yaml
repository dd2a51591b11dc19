finding: {file: train.py, line_has: "SFTTrainer("}
replay: {ranks: 1}
bad: {raises: "together with a `peft_config`"}
good: {prints: "finished"}
