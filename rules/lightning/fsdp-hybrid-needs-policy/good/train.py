from lightning.pytorch.strategies import FSDPStrategy
from toy import Toy, fit

fit(Toy(), strategy=FSDPStrategy(sharding_strategy="FULL_SHARD"), enable_checkpointing=False)
