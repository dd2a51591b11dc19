from torch.optim import AdamW
from toy import Toy, fit


class Split(Toy):
    automatic_optimization = False

    def configure_optimizers(self):
        return AdamW([{"params": [self.net.weight]}, {"params": [self.net.bias]}])


fit(Split(), strategy="deepspeed_stage_2")
