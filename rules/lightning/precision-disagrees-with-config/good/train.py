from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit

config = {"zero_optimization": {"stage": 2}}
fit(Toy(), strategy=DeepSpeedStrategy(config=config), precision="bf16-true")
