"""A real Firefox that can reach loopback and nothing else."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver

from tests.lab.processes import wait_for
from tests.lab.tools import install, program


@contextmanager
def browser(workdir: Path, width: int = 1280, height: int = 900) -> Iterator[webdriver.Firefox]:
    prefix = install("firefox")
    options = webdriver.FirefoxOptions()
    options.binary_location = str(prefix / "bin/FirefoxApp/firefox")
    options.enable_bidi = True  # for phone(), as a window cannot be made that narrow
    for argument in ("-headless", f"--width={width}", f"--height={height}"):
        options.add_argument(argument)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(workdir),
        "TMPDIR": str(workdir),
        # The group's own GTK and fonts, so that the machine needs none.
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "FONTCONFIG_FILE": str(prefix / "etc/fonts/fonts.conf"),
    }
    service = webdriver.FirefoxService(
        str(program("geckodriver")), log_output=str(workdir / "geckodriver.log"), env=environment
    )
    # Firefox sends all but loopback to its proxy, and this one refuses every connection.
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        proxy = {"type": 1, "failover_direct": False, "allow_bypass": False}
        for scheme in ("http", "ssl"):
            proxy |= {scheme: "127.0.0.1", f"{scheme}_port": dead_end.getsockname()[1]}
        for name, value in proxy.items():
            options.set_preference(f"network.proxy.{name}", value)
        options.unhandled_prompt_behavior = "dismiss and notify"  # so a prompt fails the next command
        options.set_preference("network.dns.disabled", True)
        with webdriver.Firefox(options, service) as driver:
            yield driver


def texts(driver: webdriver.Firefox, selector: str) -> list[str]:
    """The text of each visible match. It is read in one step, as a page may redraw itself."""
    script = "return [...document.querySelectorAll(arguments[0])].filter(n => n.checkVisibility())"
    return driver.execute_script(script + ".map(n => n.innerText)", selector)


def sign_in(driver: webdriver.Firefox, key: str) -> None:
    """Types a key into the form of the open status page."""
    wait_for(lambda: texts(driver, "#sign-in"), "the key form")
    driver.find_element("id", "admin-key").send_keys(key + webdriver.Keys.ENTER)


@contextmanager
def phone(driver: webdriver.Firefox) -> Iterator[None]:
    """Makes the page as wide as a phone's screen for a while."""
    context = driver.current_window_handle
    driver.browsing_context.set_viewport(context=context, viewport={"width": 390, "height": 844})
    try:
        yield
    finally:
        driver.browsing_context.set_viewport(context=context, viewport=None)


def fetched(driver: webdriver.Firefox) -> list[str]:
    """The addresses that the open page has asked for, besides its own."""
    return driver.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
