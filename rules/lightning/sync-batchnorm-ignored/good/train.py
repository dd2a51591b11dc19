from torch import nn
from toy import Toy, fit

model = Toy()
model.norm = nn.SyncBatchNorm(8, affine=False)
fit(model, strategy="deepspeed_stage_2")
print("layer:", type(model.norm).__name__)
