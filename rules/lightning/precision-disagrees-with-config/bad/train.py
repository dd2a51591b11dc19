from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit

config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
fit(Toy(), strategy=DeepSpeedStrategy(config=config))
