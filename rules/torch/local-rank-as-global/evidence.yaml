finding: {file: train.py, line_has: "rank="}
check: {gpus: 4}
source:
  package: torch
  file: torch/utils/data/distributed.py
  has: "indices[self.rank : self.total_size : self.num_replicas]"
not_run: it needs two nodes
