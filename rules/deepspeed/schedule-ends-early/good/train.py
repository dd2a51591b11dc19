from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit

config = {
    "zero_optimization": {"stage": 2},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 2, "total_num_steps": 10},
    },
}
fit(Toy(), strategy=DeepSpeedStrategy(config=config), max_steps=10)
