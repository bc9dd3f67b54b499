import pytest


@pytest.fixture
def at_call(monkeypatch):
    """Does something once, just before a function's nth call from now."""

    def arrange(owner, name, number, action):
        original, calls = getattr(owner, name), []

        def wrapper(*arguments, **keywords):
            calls.append(None)
            if len(calls) == number:
                action()
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, wrapper)

    return arrange
