from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit

strategy = DeepSpeedStrategy(stage=2, offload_optimizer=True)
strategy.config["zero_force_ds_cpu_optimizer"] = False
fit(Toy(), strategy=strategy)
