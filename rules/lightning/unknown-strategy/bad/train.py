from toy import Toy, fit

fit(Toy(), strategy="deepspeed_stage2")
