"""Creates the optimizer and the learning rate schedule, which every engine uses."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from zdoctor.instrument import randomness
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.engines.base import Unsupported
from zdoctor.train.models import Model
from zdoctor.train.schedule import learning_rate
from zdoctor.train.user_code import UserCode

# These engines give the optimizer slices of a flat buffer, and not the model's tensors.
_FLATTENING = ("fsdp1", "zero1", "zero2", "zero3")
_LENGTHS = ("num_training_steps", "total_steps", "T_max")


class Optimization:
    """A run's optimizer and schedule: torch's AdamW or SGD, or what the config names by path."""

    def __init__(self, config: TrainConfig, code: UserCode, device: torch.device) -> None:
        self._config, self._code, self._device = config, code, device
        self.learning_rate: Callable[[int], float] = partial(learning_rate, config)
        with randomness.preserved(device):
            if config.optimizer.scheduler:
                rates = self._scheduled_rates()
                self.learning_rate = lambda step: rates[step - 1]
            is_flat = config.optimizer.factory and config.strategy in _FLATTENING
            if is_flat and not self._is_elementwise():
                raise Unsupported(
                    f"optimizer.factory is {config.optimizer.factory}, whose update depends on a "
                    f"tensor's shape or norm. {config.strategy} would give it slices of a flat "
                    "buffer, and silently train something else; use ddp or zero0"
                )

    def new_optimizer(self, model: Model) -> torch.optim.Optimizer:
        """Create the optimizer. Call it after wrapping: FSDP replaces the parameters.

        It is used under DeepSpeed too, whose own Adam kernels take a minute or more to compile.
        """
        parameters = model.root.named_parameters()
        named = {name.replace("_fsdp_wrapped_module.", ""): each for name, each in parameters}
        decay = self._config.optimizer.weight_decay
        return self._create(
            [
                {"params": [named[n] for n in names], "weight_decay": decay * (kind == "decayed")}
                for kind, names in model.layout.groups.items()
            ]
        )

    def _create(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        settings = self._config.optimizer
        if settings.factory:
            arguments = {**settings.arguments, "lr": settings.lr}
            made = self._call("optimizer.factory", settings.factory, groups, arguments)
            if not isinstance(made, torch.optim.Optimizer):
                raise UsageError(f"optimizer.factory returned a {type(made).__name__}.")
            return made
        fused = settings.fused or None
        if settings.name == "sgd":
            return torch.optim.SGD(groups, settings.lr, settings.momentum, fused=fused)
        betas = settings.beta1, settings.beta2
        return torch.optim.AdamW(groups, settings.lr, betas, settings.eps, fused=fused)

    def _call(self, key: str, path: str, first: object, arguments: dict[str, Any]) -> Any:
        try:
            return self._code.get(key, path)(first, **arguments)
        except (TypeError, ValueError) as error:
            cause = str(error).rstrip(".")
            raise UsageError(f"{key} is {path}, which rejects its arguments: {cause}.") from error

    def _is_elementwise(self) -> bool:
        """Return whether a matrix and its flat pieces get the same updates."""
        start, *gradients = torch.randn(4, 8, 6, device=self._device)

        def trained(split: Callable[[torch.Tensor], Any]) -> torch.Tensor:
            parameters = [each.clone().requires_grad_() for each in split(start)]
            optimizer = self._create([{"params": parameters, "weight_decay": 0.0}])
            optimizer.param_groups[0]["lr"] = 0.1
            for gradient in gradients:
                for parameter, part in zip(parameters, split(gradient), strict=True):
                    parameter.grad = part.clone()
                optimizer.step()
            return torch.cat([each.detach().flatten() for each in parameters])

        whole = trained(lambda matrix: [matrix])
        try:
            return torch.allclose(whole, trained(lambda m: m.flatten().split(20)), atol=1e-5)
        except (UsageError, ValueError, RuntimeError, AssertionError):
            return False

    def _scheduled_rates(self) -> list[float]:
        """Step the scheduler through the whole run on a stand-in, so that it has no state."""
        config, settings, key = self._config, self._config.optimizer, "optimizer.scheduler"
        assert settings.scheduler
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], settings.lr)
        group = optimizer.param_groups[0]
        lengths = {
            **dict.fromkeys(_LENGTHS, config.steps),
            "num_warmup_steps": settings.warmup_steps,
        }
        taken = inspect.signature(self._code.get(key, settings.scheduler)).parameters
        arguments = {name: length for name, length in lengths.items() if name in taken}
        arguments |= copy.deepcopy(settings.scheduler_arguments)
        scheduler = self._call(key, settings.scheduler, optimizer, arguments)
        rates = [float(group["lr"])]
        try:
            optimizer.step()
            for _ in range(config.steps - 1):
                scheduler.step()
                rates.append(float(group["lr"]))
        except (TypeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"{key} is {settings.scheduler}, but its step() fails after step {len(rates)} "
                f"({error}); the learning rate may depend only on the step."
            ) from error
        if group["momentum"]:
            raise UsageError(
                f"{key} is {settings.scheduler}, which also changes the momentum; set "
                "cycle_momentum to false in optimizer.scheduler_arguments."
            )
        return rates
