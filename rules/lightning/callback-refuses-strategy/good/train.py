from lightning.pytorch.callbacks import StochasticWeightAveraging
from toy import Toy, fit

fit(Toy(), strategy="ddp", callbacks=[StochasticWeightAveraging(0.01)])
