from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from toy import Toy, fit

fit(Toy(), strategy=FSDPStrategy(auto_wrap_policy={nn.Linear}), enable_checkpointing=False)
