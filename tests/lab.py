"""A real JupyterLab on loopback, driven through headless Chromium."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import nbformat

CHROMIUM_OPTIONS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",  # or every frame goes through an emulated one
    "--disable-software-rasterizer",
]


class Lab:
    def __init__(self, root, url, token, browser):
        self.root, self._url, self._token, self._browser = root, url, token, browser

    def write(self, name, cells):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.root / name)

    @contextmanager
    def open(self, name, *, dark=False, height=1000):
        """The notebook's page, once its kernel is idle. The kernel is shut down afterwards."""
        page = self._browser.new_page()
        page.set_viewport_size({"width": 1150, "height": height})
        page.emulate_media(color_scheme="dark" if dark else "light")
        page.set_default_timeout(120_000)
        try:
            page.goto(f"{self._url}/doc/tree/{name}?token={self._token}")
            wait_for_kernel(page)
            yield page
        finally:
            page.close()
            for session in json.loads(self.request("api/sessions")):
                self.request(f"api/sessions/{session['id']}", "DELETE")

    def request(self, path, method="GET"):
        request = urllib.request.Request(f"{self._url}/{path}?token={self._token}", method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read()


def wait_for_kernel(page):
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.status === 'idle'")


def command(page, name, wait=False):
    """Run one of JupyterLab's commands, such as `notebook:run-all-cells`."""
    call = "window.jupyterapp.commands.execute(name)"
    page.evaluate(f"async name => {{ {'await' if wait else ''} {call}; }}", name)


@contextmanager
def running_lab(folder, chromium):
    from playwright.sync_api import sync_playwright

    root, settings = folder / "notebooks", folder / "settings" / "@jupyterlab"
    root.mkdir()
    for name, values in {
        "apputils-extension/themes": {"adaptive-theme": True},
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        path = settings / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    private = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")
    environment = {name: str(folder / name.lower()) for name in private}
    environment = {**os.environ, **environment, "JUPYTERLAB_SETTINGS_DIR": str(settings.parent)}
    environment.pop("MPLBACKEND", None)
    arguments = [
        *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1"),
        *(f"--port={port}", f"--IdentityProvider.token={token}", f"--notebook-dir={root}"),
        "--LabApp.extension_manager=readonly",
        "--LanguageServerManager.autodetect=False",
    ]
    with (folder / "server.log").open("w") as log, sync_playwright() as playwright:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *arguments], env=environment, stderr=log
        )
        try:
            # One profile for all pages, so that JupyterLab's scripts are fetched and compiled once.
            browser = playwright.chromium.launch_persistent_context(
                folder / "profile", executable_path=chromium, args=CHROMIUM_OPTIONS
            )
            lab = Lab(root, f"http://127.0.0.1:{port}", token, browser)
            _wait_for(lab, server)
            yield lab
            browser.close()
        finally:
            server.terminate()
            server.wait(30)


def _wait_for(lab, server):
    deadline = time.monotonic() + 120
    while True:
        try:
            return lab.request("api/status")
        except OSError:
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.2)
