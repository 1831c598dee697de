"""The pytest plugin behind `--fake-profile`, which runs the tests of the fake Ollama as another release."""

from tests.lab.fake_ollama import PROFILES, FakeOllama


def pytest_addoption(parser):
    text = "the Ollama that the fake is by default; this leaves out the tests that cannot start one"
    parser.addoption("--fake-profile", choices=list(PROFILES), help=text)


def pytest_configure(config):
    FakeOllama.default_profile = config.getoption("fake_profile") or FakeOllama.default_profile


def pytest_collection_modifyitems(config, items):
    if config.getoption("fake_profile"):
        config.hook.pytest_deselected(items=[item for item in items if not _may_use_the_fake(item)])
        items[:] = filter(_may_use_the_fake, items)


def _may_use_the_fake(item):
    """A fixture that starts a gateway before a fake of its own needs a folder for that gateway."""
    return bool({"fake", "tmp_path_factory"} & {*item.fixturenames}) or hasattr(item.module, "FakeOllama")
