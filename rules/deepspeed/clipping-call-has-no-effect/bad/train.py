from toy import Toy, fit


class Mine(Toy):
    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.5)


fit(Mine(), strategy="deepspeed_stage_2")
