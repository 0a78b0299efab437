import shutil
from contextlib import contextmanager


@contextmanager
def new_page():
    """A page of Chromium that reaches only loopback and files, and lists what else it asked for."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.blocked = []

        def block(route):
            page.blocked.append(route.request.url)
            route.abort()

        page.route(lambda url: not url.startswith(("http://127.0.0.1", "file:")), block)
        yield page
