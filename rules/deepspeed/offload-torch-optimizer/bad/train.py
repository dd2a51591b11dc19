from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit

strategy = DeepSpeedStrategy(stage=2, offload_optimizer=True)
fit(Toy(), strategy=strategy)
