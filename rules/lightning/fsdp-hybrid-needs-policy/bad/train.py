from lightning.pytorch.strategies import FSDPStrategy
from toy import Toy, fit

fit(Toy(), strategy=FSDPStrategy(sharding_strategy="HYBRID_SHARD"), enable_checkpointing=False)
