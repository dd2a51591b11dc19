"""Counts the parameters of a decoder from its `config.json`, never too high.

scripts/dump_decoders.py builds every type of model that Transformers has, and lists those for which
the formula holds.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from zdoctor.facts import facts

_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
# With one of these, some layers have no experts, or an attention of another size.
_IRREGULAR_KEYS = (
    *("mlp_only_layers", "first_k_dense_replace", "num_dense_layers", "mlp_layer_types"),
    *("num_kv_shared_layers", "kv_lora_rank", "full_attn_idxs"),
)
_PLAIN_LAYERS = ("full_attention", "sliding_attention")


class Shape(NamedTuple):
    """The sizes of a decoder whose layers are all alike."""

    layers: int
    hidden: int
    vocabulary: int
    is_tied: bool
    # The widths of all queries and of all keys.
    queries: int
    keys: int
    # The width and the matrices of an MLP, and the number of MLPs in a layer.
    mlp: int
    mlp_matrices: int
    experts: int

    @property
    def embeddings(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.is_tied else 2)

    @property
    def layer_parameters(self) -> int:
        """The elements of the matrices of all layers. Norms, biases and routers are left out."""
        widths = 2 * (self.queries + self.keys) + self.mlp * self.mlp_matrices * self.experts
        return self.layers * self.hidden * widths


def shape_of(config: Mapping[str, object]) -> Shape | None:
    """Return the shape, or None if the formula is not known to hold for this config."""
    matrices = next((count for count in (2, 3) if _is_listed(config, str(count))), None)
    return with_matrices(config, matrices) if matrices else None


def _is_listed(config: Mapping[str, object], name: str) -> bool:
    return config.get("model_type") in facts("decoders")[name].split()


def with_matrices(config: Mapping[str, object], matrices: int) -> Shape | None:
    """Return the shape of a decoder whose MLP has that many matrices."""

    def number(*keys: str) -> int:
        values = (config.get(key) for key in keys)
        return next((each for each in values if type(each) is int and 0 < each < 1 << 24), 0)

    hidden, heads = number("hidden_size"), number("num_attention_heads")
    experts = number(*_EXPERT_KEYS) or 1
    mlp = number(*["moe_intermediate_size"] * (experts > 1), "intermediate_size", "ffn_dim")
    layers, vocabulary = number("num_hidden_layers"), number("vocab_size")
    is_irregular = number("decoder_sparse_step") > 1 or any(map(config.get, _IRREGULAR_KEYS))
    kinds = config.get("layer_types")
    is_irregular |= isinstance(kinds, list) and any(each not in _PLAIN_LAYERS for each in kinds)
    if is_irregular or not all((hidden, heads, mlp, layers, vocabulary)):
        return None
    head = number("head_dim") or hidden // heads
    # A key that the file leaves out has a default that is not known here, so the least is taken.
    keys = head * (number("num_key_value_heads") or 1)
    if _is_listed(config, "ungrouped"):
        keys = head * heads
    is_tied = config.get("tie_word_embeddings", not _is_listed(config, "untied")) is not False
    return Shape(layers, hidden, vocabulary, is_tied, head * heads, keys, mlp, matrices, experts)
