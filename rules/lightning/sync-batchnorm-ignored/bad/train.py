from torch import nn
from toy import Toy, fit

model = Toy()
model.norm = nn.BatchNorm1d(8, affine=False)
fit(model, strategy="deepspeed_stage_2", sync_batchnorm=True)
print("layer:", type(model.norm).__name__)
