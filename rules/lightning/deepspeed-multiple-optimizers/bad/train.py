from torch.optim import AdamW
from toy import Toy, fit


class Split(Toy):
    automatic_optimization = False

    def configure_optimizers(self):
        return [AdamW([self.net.weight]), AdamW([self.net.bias])]


fit(Split(), strategy="deepspeed_stage_2")
