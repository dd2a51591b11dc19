from toy import Toy, fit

fit(Toy(), strategy="deepspeed_stage_2", devices=2)
