"""Wraps the user's module and its loss function in one module."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from zdoctor.model.errors import UsageError

Function = Callable[[nn.Module, Any], Any]


class ModelWithLoss(nn.Module):
    """A module whose forward pass returns a batch's mean loss, or its predictions.

    The engines wrap this instead of the user's module, so the loss function may call that module
    several times, or read its attributes.
    """

    def __init__(self, network: nn.Module, loss: Function | None, predict: Function | None) -> None:
        super().__init__()
        self.network = network
        self.loss = loss or default_loss
        self.predict = predict or _default_outputs

    def forward(self, batch: Any, predict: bool = False) -> Any:
        if predict:
            return self.predict(self.network, batch)
        loss = self.loss(self.network, batch)
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return loss.reshape(()).float()
        is_tensor = isinstance(loss, Tensor)
        found = f"a tensor of shape {[*loss.shape]}" if is_tensor else f"a {type(loss).__name__}"
        raise UsageError(
            f"the loss is {found}, not a scalar tensor; "
            "model.loss must name a function (model, batch) that returns the batch's mean loss."
        )


def default_loss(network: nn.Module, batch: Any) -> Any:
    """Call `network` on `batch`, and return the loss that it computes itself."""
    return _get_field(_call(network, batch), "loss")


def _default_outputs(network: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if key != "labels"}
    return _get_field(_call(network, batch), "logits")


def _call(network: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return network(**batch)
    return network(*batch) if isinstance(batch, list | tuple) else network(batch)


def _get_field(output: Any, name: str) -> Any:
    """Return the key or attribute `name` of a model's output, or else the output itself."""
    return (
        output.get(name, output) if isinstance(output, Mapping) else getattr(output, name, output)
    )
