"""A target's answer for one kernel."""

import pytest

from ai_quant.litert.model.schema import schema
from ai_quant.litert.ops.kernel import Kernel
from ai_quant.litert.targets.limits import Limits
from ai_quant.litert.targets.target import Device, Target

LIMITS = Limits(
    ("int8",), ("int8",), ("tensor",), max_version=3, max_rank=4, max_options={"strideW": 2}, resize_factors=(2, 4)
)
TARGET = Target((Device(ops={"CONV_2D": LIMITS}, takes_unlisted_ops=False, static_shapes=True),))
SMALL = (1, 4, 4, 3)


@pytest.mark.parametrize(
    ("field", "accepted", "refused", "reason"),
    [
        ("kind", "CONV_2D", "ADD", "does not have this op"),
        ("types", ("int8",), ("int8", "int16"), "no int16 kernel"),
        ("weight_types", ("int8",), ("int4",), "no int4 weights"),
        ("granularities", ("tensor",), ("channel",), "no scales per channel"),
        ("version", 3, 4, "needs version 4"),
        ("shapes", (SMALL, (1, 8, 8, 3)), (SMALL, (1, 8, 8, 3, 1)), "more than 4 axes"),
        ("shapes", (SMALL, (1, 16, 16, 3)), (SMALL, (1, 12, 12, 3)), "other than 2, 4"),
        ("has_dynamic_shape", False, True, "only known at run time"),
        ("options", schema.Conv2DOptionsT(strideW=2), schema.Conv2DOptionsT(strideW=3), "strideW is over 2"),
    ],
)
def test_each_limit_is_checked_on_its_own(field, accepted, refused, reason):
    assert TARGET.accepts(Kernel(**{"kind": "CONV_2D", field: accepted}))
    assert reason in TARGET.why_not(Kernel(**{"kind": "CONV_2D", field: refused}))


def test_only_targets_that_run_on_xnnpack_have_a_cost_model():
    assert Target().cost("avx2").cpu == "avx2"
    assert Target((Device(integer_only=True),)).cost() is None
    assert Target((Device(rewrites="off"),)).cost() is None
    gpu = Device(rewrites="off", cpu_fallback=True)
    assert Target((gpu,)).cost() is None and Target((Device(), gpu)).cost() is not None
