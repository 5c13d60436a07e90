import pytest

from tests.support.episodes import ScriptedSampler


@pytest.fixture
def sampler(chat_tokenizer, monkeypatch, request):
    from tp.device import world

    monkeypatch.setattr(world, "rank", lambda: 0)
    monkeypatch.setattr(world, "size", lambda: 1)
    yield (scripted := ScriptedSampler(chat_tokenizer(), length=getattr(request, "param", 2000)))
    for pools in scripted.kept.values():
        pools.close()
