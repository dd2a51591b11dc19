finding: {file: train.py, line_has: "import SmolLM3Config"}
requires: ["transformers<4.53"]
check: {target: ["transformers==4.51.3"]}
replay: {ranks: 1}
bad: {raises: "cannot import name 'SmolLM3Config'"}
good: {prints: "finished"}
