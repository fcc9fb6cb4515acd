"""The memory that a decoder's state takes, before and after its KV cache became int8."""

from dataclasses import dataclass

from ai_quant.base import text
from ai_quant.litert.model.calls import StatePairs
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.ops.decoder import find_decoder
from ai_quant.numerics import dtypes


@dataclass(frozen=True)
class CacheSizes:
    """The bytes of all state, at the full context."""

    context: int
    float_bytes: int
    quantized_bytes: int
    kept_bytes: int  # of those, in state that stays float, such as a convolution's
    ports: frozenset[str]  # the names of the int8 inputs and outputs, which a caller only hands back

    @classmethod
    def of(cls, original: Graph, quantized: Graph, state: StatePairs) -> "CacheSizes":
        decoder = find_decoder(original, state)
        assert decoder and decoder.decode
        key, names = decoder.decode.signature.key, decoder.decode.caches
        before, after = (
            {name: graph.tensors[own.inputs[name]] for own in graph.entry_points if own.key == key for name in names}
            for graph in (original, quantized)
        )
        kept = [after[name] for name in names if not after[name].is_quantized]
        float_bytes, quantized_bytes, kept_bytes = (
            sum(tensor.size * dtypes.bits(tensor.dtype) // 8 for tensor in tensors)
            for tensors in (before.values(), after.values(), kept)
        )
        pairs = (pair for own in state.values() for pair in own.items() if pair[0] in after)
        ports = frozenset(port for pair in pairs if after[pair[0]].is_quantized for port in pair)
        return cls(decoder.context, float_bytes, quantized_bytes, kept_bytes, ports)

    def __str__(self) -> str:
        sizes = f"{text.size(self.float_bytes)} -> {text.size(self.quantized_bytes)}"
        kept = f", with {text.size(self.kept_bytes)} of other state that stays float" if self.kept_bytes else ""
        return f"int8 KV cache for {text.counted(self.context, 'token')}: {sizes}{kept}"

    def to_json(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name != "ports"}
