finding: {file: train.py, line_has: "= get_peft_model"}
requires: ["transformers<5.1", "torch>=2.10"]
check: {target: ["transformers==4.51.3"]}
replay: {ranks: 1}
bad: {raises: "zip() argument 2 is longer than argument 1"}
good: {prints: "finished"}
