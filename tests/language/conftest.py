import pytest

from ai_quant.language import chat as runtime_chat
from ai_quant.language import check_text
from ai_quant.language import fit as decoder_fit
from tests.support import chat


@pytest.fixture
def little_text(monkeypatch):
    monkeypatch.setitem(decoder_fit._TOKENS, "normal", 1152)
    monkeypatch.setattr(check_text, "PASSAGES", [chat.text(40, 50)])
    monkeypatch.setattr(runtime_chat, "is_installed", lambda: False)  # it may report its use over the network
