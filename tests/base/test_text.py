import pytest

from ai_quant.base.text import shortened

MODULES = "__main__.Net/transformers.models.bert.modeling_bert.BertModel_bert/transformers.models.bert.modeling_bert."


@pytest.mark.parametrize("most", [40, 48, 80])
def test_long_names_keep_the_end_where_they_differ(most):
    names = [
        f"{MODULES}Block_{block}/torch.nn.modules.normalization.LayerNorm_{norm};5"
        for block in (0, 1, 11)
        for norm in ("first", "last")
    ]
    shown = {shortened(name, most) for name in names}
    assert len(shown) == len(names)
    assert max(map(len, shown)) <= most


def test_short_names_stay_and_huge_ones_are_cut():
    assert shortened("torch.nn.Linear", 40) == "torch.nn.Linear"
    assert shortened("start" + "a." * 500_000 + "end", 20) == "start...." + "a." * 4 + "end"
