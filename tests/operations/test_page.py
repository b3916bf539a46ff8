"""The status page in a real browser."""

import pytest
from browser import CHROMIUM, Browser
from harness import free_port, wait_until

from feedline.dispatcher.state import State
from feedline.dispatcher.status import status_of

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


def test_a_live_job_whose_names_are_markup(browser, live):
    origin = f"http://127.0.0.1:{live.http_port}/"
    browser.open(origin)
    wait_until(lambda: browser.texts("h1") == ["The job is waiting for data"])
    assert browser.texts(".job .name") == [live.job_name]
    assert live.tag in browser.texts("#workers td")
    assert not browser.run("window.hit || document.querySelector('main img, main script') !== null")
    assert browser.texts(".op.slowest code") == ["map(decode)"]
    assert browser.texts(".op code")[2:4] == ["map(decode)", "map(abs)"]
    wait_until(lambda: "would end that" in browser.texts(".advice")[0])
    assert wait_until(lambda: browser.texts("#wanted-executors.short"))[0].endswith(" wanted")

    first = browser.texts(".consumers td")
    wait_until(lambda: browser.texts(".consumers td") != first)
    widths = "[...document.querySelectorAll('.plot .line')].map((line) => line.getBBox().width > 0)"
    wait_until(lambda: browser.run(widths) == [True, True])

    backgrounds = set()
    for scheme in ("dark", "light"):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        browser.call("Emulation.setEmulatedMedia", features=[feature])
        backgrounds.add(browser.run("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    # A breach of the content security policy would be in the log.
    assert browser.heard("Runtime.exceptionThrown") == browser.heard("Log.entryAdded") == []
    urls = [each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith((origin, "data:"))] == []


def test_a_thousand_workers_and_consumers_then_an_outage_and_a_restart(browser, serve, crowd):
    port = serve(lambda: status_of(crowd), free_port())
    browser.open(f"http://127.0.0.1:{port}/")
    wait_until(lambda: browser.texts("footer span") == ["8 of 1,000"] * 2)
    assert browser.texts(".consumers td")[0] == "rank 777"
    assert browser.texts("#executors") == ["8,000"] and len(browser.texts(".mark")) == 1
    browser.run("document.querySelector('#workers button').click()")
    assert len(browser.texts("#workers tbody tr")) == 1000
    browser.run("document.querySelector('#workers input').focus()")
    browser.call("Input.insertText", text="NODE-431")
    assert browser.texts("#workers td.id") == ["w431"]

    serve.stop()
    (alert,) = wait_until(lambda: browser.texts("[role=alert]"))
    assert "does not answer. The figures below are from" in alert
    assert browser.texts("#link") == ["No answer"]

    serve(lambda: status_of(State()), port)
    wait_until(lambda: browser.texts("h1") == ["No job is running"])
    assert browser.texts("[role=alert], .job, #workers") == []
    assert browser.heard("Runtime.exceptionThrown") == []
