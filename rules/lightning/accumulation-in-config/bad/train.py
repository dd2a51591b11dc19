from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit

fit(Toy(), strategy=DeepSpeedStrategy(config="ds_config.json"))
