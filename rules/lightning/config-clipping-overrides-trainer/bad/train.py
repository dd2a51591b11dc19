from lightning.pytorch.strategies import DeepSpeedStrategy
from toy import Toy, fit

config = {"gradient_clipping": 0, "zero_optimization": {"stage": 2}}
fit(Toy(), strategy=DeepSpeedStrategy(config=config), gradient_clip_val=0.5)
