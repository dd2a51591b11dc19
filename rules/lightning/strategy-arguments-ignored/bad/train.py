from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit

fit(Toy(), strategy=DeepSpeedStrategy(stage=3, config="ds_config.json"))
