"""Which ops do more than compute their outputs from their inputs."""

from ai_quant.litert.model.graph import ABSENT, Graph, Op
from ai_quant.litert.model.schema import UNKNOWN_OP

_STATEFUL = (
    "CUSTOM",
    "DELEGATE",
    "HASHTABLE",
    "RANDOM",
    "MULTINOMIAL",
    "VAR_",
    "READ_VAR",
    "ASSIGN_VAR",
    "STABLEHLO_RNG",
    "STABLEHLO_CUSTOM",
    UNKNOWN_OP,
)


def is_pure(graph: Graph, op: Op) -> bool:
    """Tell whether the op's outputs follow from its inputs alone, and running it changes nothing else."""
    has_state = any(graph.tensors[i].is_variable for i in op.inputs if i != ABSENT)
    return not (op.kind.startswith(_STATEFUL) or op.called_subgraphs or has_state)
