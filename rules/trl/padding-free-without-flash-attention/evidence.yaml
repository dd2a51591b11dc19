finding: {file: train.py, line_has: "padding_free"}
replay: {ranks: 1}
requires: ["transformers<4.53.1"]
check: {target: ["transformers==4.51.3", "trl==0.17.0"]}
bad: {prints: "samples are separate: False"}
good: {prints: "samples are separate: True"}
