import pytest

from advtransfer.audit import cascade, ranked_apgd


@pytest.fixture(autouse=True)
def short_attacks(monkeypatch):
    monkeypatch.setattr(ranked_apgd, "_ROUNDS", ranked_apgd._ROUNDS[:4])
    monkeypatch.setattr(ranked_apgd, "_FIRST_EXTENSION_STEPS", 50)
    monkeypatch.setattr(cascade, "_FULL_QUERY_COUNT", 400)
    monkeypatch.setattr(cascade, "_SAMPLE_QUERY_COUNT", 100)
