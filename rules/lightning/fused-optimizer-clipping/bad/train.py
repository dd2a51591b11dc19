import torch
from toy import Toy, fit


class Mine(Toy):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


fit(Mine(), strategy="ddp", precision="bf16-mixed", gradient_clip_val=1.0)
