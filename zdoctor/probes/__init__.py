"""`zdoctor probe`: short training runs on real ranks, and the checks on their results.

`plan` decides which runs to do, `runner` and `prober` execute them, and `checks`, `agreement` and
`hardware` turn the ranks' events into results. Only `worker` and `adapters` run inside the ranks
and import torch.
"""
