from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit

fit(Toy(), strategy=DeepSpeedStrategy(initial_scale_power=32), precision="16-mixed")
