import os
import shutil

import pytest
from report.result_builders import RESULT_BUILDERS

CHROMIUM_EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(params=RESULT_BUILDERS, ids=lambda builder: builder.__name__.removeprefix("build_"))
def result(request):
    """Return each type of result in turn."""
    return request.param()


@pytest.fixture(scope="module")
def browser():
    installed_executables = filter(None, map(shutil.which, CHROMIUM_EXECUTABLE_NAMES))
    executable = os.environ.get("CHROMIUM") or next(installed_executables, None)
    if executable is None:
        pytest.skip("requires Chromium on PATH, or its path in the environment variable CHROMIUM")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])
