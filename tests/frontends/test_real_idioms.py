"""Ways in which real training scripts are written, each with a fault that must still be found."""

import pytest
from setups import TORCHRUN, program
from support import found, run, write

NET = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)
        def forward(self, x):
            return self.layer(x)
        def report(self):
            return 1
        def refill(self):
            self.layer.reset_parameters()
    class Rows(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return DATA[index] * (random.random() > 0.1)
    import random, sys
    from torch.utils.data import BatchSampler
    DATA = torch.ones(64, 8)
"""
DDP = "dist.init_process_group('nccl'); model = DDP(Model())\n"
MAYBE_DDP = (
    "import lib\ncfg, model = lib.load(), Model()\n"
    "if cfg.many: dist.init_process_group(); model = DDP(model)\n"
)
ACCELERATE = """
    accelerator, net = Accelerator({}), {}
    model, optimizer = accelerator.prepare(net, AdamW(net.parameters()))
"""
EPOCHS = "for epoch in range(9):\n    for x in loader:\n        model(x).sum().backward()"
META = "dist.init_process_group()\nwith torch.device('meta'): model = Model()\nfully_shard(model)\n"
BATCHES = "rows = Rows(); order = DistributedSampler(rows)\n"

CASES = {
    "a counter that is read before it is incremented": (
        DDP + "n = 0\nwhile True:\n    if n >= 5: model.report()\n    n += 1",
        "error wrapper-hides-attribute",
    ),
    "a counter that a method increments": (
        DDP
        + "class State:\n    step = 0\n    def __init__(self): self.step = 1\n"
        + "    def advance(self): self.step = self.step + 1\n"
        + "state = State()\nfor x in DATA:\n    if state.step % 9 == 0: model.report()\n"
        + "    state.advance()",
        "error wrapper-hides-attribute",
    ),
    "DDP behind a test of the environment": (
        "model = Model()\nif 'RANK' in os.environ and int(os.environ['WORLD_SIZE']) > 1:\n"
        "    dist.init_process_group(); model = DDP(model)\nmodel.report()",
        "error wrapper-hides-attribute",
    ),
    "a value that is None in the first iteration only": (
        DDP + "best = None\nfor x in DATA:\n    if best is not None: model.report()\n    best = x",
        "error wrapper-hides-attribute",
    ),
    "a method that the model inherits from another package": (
        "import zoo\ndist.init_process_group(); model = DDP(zoo.make())\nmodel.no_weight_decay()",
        "error wrapper-hides-attribute",
    ),
    "a seed for each rank, and a loader that does not shuffle": (
        (DDP, "torch.manual_seed(dist.get_rank()); loader = DataLoader(Rows())", EPOCHS),
        "warning data-not-sharded",
    ),
    "a loop that never runs": (DDP + "while 1 < 0: model.report()", None),
    "DDP behind an unknown setting": (
        MAYBE_DDP + "model.report()",
        "error wrapper-hides-attribute",
    ),
    "a model that is unwrapped under the same unknown setting": (
        MAYBE_DDP + "(model.module if cfg.many else model).report()\n"
        "if cfg.many: model.module.report()\nelse: model.report()",
        None,
    ),
    "a rank that is kept in another package's config": (
        MAYBE_DDP + "cfg.job.rank = dist.get_rank()\nif cfg.job.rank == 0: dist.barrier()",
        "error collective-on-some-ranks",
    ),
    "a rank that is kept in a named tuple": (
        DDP + "import typing\nclass Place(typing.NamedTuple):\n    rank: int\n"
        "if Place(dist.get_rank()).rank == 0: dist.barrier()",
        "error collective-on-some-ranks",
    ),
    "a subclass of DistributedSampler": (
        (
            DDP,
            "class Mine(DistributedSampler): pass",
            "loader = DataLoader(DATA, sampler=Mine(DATA))",
            EPOCHS,
        ),
        "warning sampler-epoch-not-set",
    ),
    "a sampler inside a batch sampler": (
        (
            DDP,
            BATCHES,
            "loader = DataLoader(rows, batch_sampler=BatchSampler(order, 2, False))",
            EPOCHS,
        ),
        "warning sampler-epoch-not-set",
    ),
    "a loader inside the user's prefetcher": (
        (
            DDP,
            BATCHES,
            "class Ahead:\n    def __init__(self, inner): self.inner = inner\n"
            "    def __iter__(self): yield from self.inner\n"
            "loader = Ahead(DataLoader(rows, sampler=order))",
            EPOCHS,
        ),
        "warning sampler-epoch-not-set",
    ),
    "a sampler that is built for each epoch's own data": (
        (
            DDP,
            "import lib",
            EPOCHS.replace(
                "loader", "DataLoader(r := lib.rows(epoch), sampler=DistributedSampler(r))"
            ),
        ),
        None,
    ),
    "an iterable dataset that walks a DistributedSampler": (
        (
            DDP,
            "class Stream(IterableDataset):\n"
            "    def __init__(self): self.order = DistributedSampler(DATA, shuffle=False)\n"
            "    def __iter__(self): yield from (DATA[i] for i in self.order)\n"
            "loader = DataLoader(Stream())",
            EPOCHS,
        ),
        None,
    ),
    "a dataset with a random augmentation": (
        (DDP, "loader = DataLoader(Rows())", EPOCHS),
        "warning data-not-sharded",
    ),
    "one of two loaders, which is then prepared": (
        (
            ACCELERATE.format("", "Model()"),
            "loader = DataLoader(Rows(), 2) if os.environ['A'] else DataLoader(Rows(), 4)\n"
            "for x in accelerator.prepare(loader): accelerator.backward(model(x).sum())",
        ),
        None,
    ),
    "a loader that only rank 0 builds": (
        (
            DDP,
            "fit = DataLoader(DATA, sampler=DistributedSampler(DATA, shuffle=False))\n"
            "if dist.get_rank() == 0: held = DataLoader(Rows())\n"
            "loader, _ = [fit, held] if dist.get_rank() == 0 else [fit, None]",
            EPOCHS,
        ),
        None,
    ),
    "a model from another package's registry": (
        (
            "import zoo",
            ACCELERATE.format("mixed_precision='fp16'", "zoo.MODELS['a']()"),
            "model(DATA).sum().backward()",
        ),
        "error backward-bypasses-framework",
    ),
    "weights that only dead code fills": (
        META + "model.to_empty(device='cuda')",
        "error weights-left-empty",
    ),
    "weights that are filled too early": (
        META + "model.refill(); model.to_empty(device='cuda')",
        "error weights-left-empty",
    ),
    "weights that are filled": (META + "model.to_empty(device='cuda'); model.refill()", None),
    "a mean of Python numbers": (
        DDP + "total = 0\nfor x in DATA:\n    total += model(x.cuda()).item()\n"
        "dist.all_reduce(torch.tensor(total / len(DATA)))",
        "error cpu-tensor-under-nccl",
    ),
    "a model on a fixed GPU, beside set_device": (
        "dist.init_process_group(); torch.cuda.set_device(int(os.environ['LOCAL_RANK']))\n"
        "model = DDP(Model().to('cuda:0'))",
        "error one-device-for-all-ranks",
    ),
    "a trainer class that a name selects": (
        DDP + "class A:\n    def run(self): model.report()\nclass B:\n    def run(self): pass\n"
        "(A() if os.environ['A'] else B()).run()",
        "error wrapper-hides-attribute",
    ),
    "a loss that is divided by the same variable": (
        (
            "k = 4",
            ACCELERATE.format("gradient_accumulation_steps=k", "Model()"),
            "for x in DATA:\n    with accelerator.accumulate(model):\n"
            "        accelerator.backward(model(x).sum() / k + 1)",
        ),
        "warning loss-divided-twice",
    ),
    "a mean of two losses, with two accumulation steps": (
        (
            ACCELERATE.format("gradient_accumulation_steps=2", "Model()"),
            "for x in DATA:\n    with accelerator.accumulate(model):\n"
            "        accelerator.backward((model(x).sum() + model(x).mean()) / 2)",
        ),
        None,
    ),
}


@pytest.mark.parametrize(("code", "expected"), CASES.values(), ids=CASES)
def test_the_idiom_is_followed(check, code, expected):
    parts = [code] if isinstance(code, str) else code
    report = check({"train.py": program(NET, *parts), "run.sh": TORCHRUN})
    assert found(report) == ([expected] if expected else [])


def test_a_call_under_no_grad_is_not_blamed_in_any_run(tmp_path):
    code = """
        with torch.no_grad(): old = model.module(DATA)
        new = model.module(DATA)
        (new - old).sum().backward()
    """
    write(tmp_path, {"train.py": program(NET, DDP, code), "run.sh": TORCHRUN})
    [output] = {run("check", ".", cwd=tmp_path, env={"PYTHONHASHSEED": s}).stdout for s in "1234"}
    assert "new = " in output
    assert "old = " not in output


@pytest.mark.parametrize(
    ("flags", "rate"),
    [("", 0.001), ("small.py", 3e-5), ("small.py --rate=0.5", 0.5), ("$(ls)", None)],
)
def test_settings_that_exec_and_globals_replace(check, flags, rate):
    code = """
        import ast
        rate = 1e-3
        for word in sys.argv[1:]:
            if "=" in word:
                key, value = word.split("=")
                globals()[key[2:]] = ast.literal_eval(value)
            else:
                exec(open(word).read())
        dist.init_process_group(); model = DDP(Model())
        optimizer = AdamW(model.parameters(), lr=rate)
        model(DATA).sum().backward(); optimizer.step()
    """
    files = {
        "train.py": program(NET, code),
        "small.py": "rate = 3e-5",
        "run.sh": f"{TORCHRUN} {flags}",
    }
    [job] = check(files, "run.sh", effective=True).effective
    assert getattr(job.values["learning_rate"], "value", None) == rate


def test_a_script_under_srun_may_test_for_the_rank_variables(check):
    code = "if 'RANK' in os.environ: print(os.environ['RANK'])\n"
    code += "dist.init_process_group(rank=int(os.environ['SLURM_PROCID'])); DDP(Model())"
    job = "#!/bin/bash\n#SBATCH --ntasks=2\nsrun python train.py"
    assert found(check({"train.py": program(NET, code), "job.sbatch": job})) == []
    code += """
for name in ("RANK", "PMI_RANK", "SLURM_PROCID"):
    if name in os.environ:
        rank = int(os.environ[name])
        break
if "SLURM_NTASKS" not in os.environ: rank = 1
if rank == 0: dist.barrier()"""
    assert found(check({"train.py": program(NET, code)})) == ["error collective-on-some-ranks"]


def test_every_public_method_of_ddp_is_known():
    from torch.nn.parallel import DistributedDataParallel

    from zdoctor.frontends.torch.loop import _is_not_on_ddp

    methods = [name for name, value in vars(DistributedDataParallel).items() if callable(value)]
    assert [name for name in methods if name[0] != "_" and _is_not_on_ddp(name)] == []


def test_the_gpus_flag_outranks_the_trainers_devices(check):
    code = """
        class Mine(Net):
            def on_validation_end(self):
                if self.trainer.is_global_zero:
                    self.all_gather(torch.ones(1))
        L.Trainer(devices=[0]).fit(Mine())
    """
    assert found(check({"train.py": program(code)})) == []
    assert found(check({}, gpus=8)) == ["error collective-on-some-ranks"]


def test_the_nodes_flag_reaches_a_script_without_a_launcher(check):
    code = "torch.cuda.set_device(int(os.environ['RANK']))\n" + DDP
    assert found(check({"train.py": program(NET, code)}, gpus=8)) == []
    assert found(check({}, gpus=16, nodes=2)) == ["error global-rank-as-device"]


@pytest.mark.parametrize(
    ("trainer", "change", "expected"),
    [
        ("strategy: ddpp", "cfg = public(cfg)", ["error unknown-strategy"]),
        ("strategy: ddpp", "OmegaConf.resolve(cfg)", ["error unknown-strategy"]),
        (
            "max_epochs: ${run.epochs}",
            "with open_dict(cfg): cfg.run.note = 1",
            ["error value-cannot-be-resolved"],
        ),
        ("max_epochs: ${run.epochs}", "with open_dict(cfg): cfg.run.epochs = 1", []),
    ],
)
def test_a_hydra_config_that_the_script_works_on(check, trainer, change, expected):
    code = f"""
        import hydra
        from omegaconf import DictConfig, OmegaConf, open_dict
        def public(node):
            if isinstance(node, DictConfig):
                return DictConfig({{k: public(v) for k, v in node.items() if k[:2] != "__"}})
            return node
        @hydra.main(config_path=".", config_name="conf")
        def main(cfg):
            {change}
            hydra.utils.instantiate(cfg.trainer).fit(Net())
        main()
    """
    config = f"run:\n  name: a\ntrainer:\n  _target_: lightning.Trainer\n  {trainer}"
    assert found(check({"train.py": program(code), "conf.yaml": config}, "train.py")) == expected
