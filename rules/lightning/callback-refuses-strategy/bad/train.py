from lightning.pytorch.callbacks import StochasticWeightAveraging
from toy import Toy, fit

fit(Toy(), strategy="deepspeed_stage_2", callbacks=[StochasticWeightAveraging(0.01)])
