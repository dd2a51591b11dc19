import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

torch.use_deterministic_algorithms(True)  # New memory then holds NaN, not leftovers.
with torch.device("meta"):
    model = nn.Linear(8, 8)
fully_shard(model)
model.to_empty(device="cpu")
print("usable:", bool(model(torch.ones(8)).isfinite().all()))
