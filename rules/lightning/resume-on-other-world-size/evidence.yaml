finding: {file: train.py, line_has: "ckpt_path"}
check: {gpus: null}
source:
  package: deepspeed
  file: deepspeed/runtime/engine.py
  has: "The checkpoint being loaded used a DP"
not_run: the example's checkpoint shards are placeholder files
