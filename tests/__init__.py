import importlib


def __getattr__(name):
    """Scripts outside the project take their small models from here."""
    if name in ("denoisers", "models"):
        return importlib.import_module(f"tests.support.{name}")
    raise AttributeError(name)
