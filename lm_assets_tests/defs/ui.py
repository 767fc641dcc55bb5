"""`dagster dev` on loopback, with its daemon, and a real browser on it."""

import json
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil
from playwright.sync_api import sync_playwright

from lm_assets_tests.project import BIN, program

FINISHED = ("SUCCESS", "FAILURE", "CANCELED")
LAPTOP = {"width": 1440, "height": 900}
WIDE = {"width": 3000, "height": 1200}
"""Wide enough that the graph's nodes show their statuses."""
_LOCATION = 'repositoryLocationName: "lm_assets.definitions"'
_SENSOR = f'{{{_LOCATION}, repositoryName: "__repository__", sensorName: "default_follow_files"}}'
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SCROLLING_SIDEWAYS = """[...document.querySelectorAll("body *")]
    .filter(box => /auto|scroll/.test(getComputedStyle(box).overflowX))
    .filter(box => box.clientWidth && box.scrollWidth > box.clientWidth + 1)
    .map(box => box.innerText)"""


def eventually(condition, seconds=240, pause=1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return result


class Ui:
    def __init__(self, folder, page):
        self.folder, self.page, self.server = folder, page, None

    def start(self):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.address = f"http://127.0.0.1:{port}"
        with (self.folder / "ui.log").open("a") as log:
            command = [BIN / "dagster", "dev", "-h", "127.0.0.1", "-p", str(port)]
            self.server = psutil.Popen(command, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT)
        eventually(self.is_up)

    def stop(self):
        """As Ctrl-C in its terminal does. Whatever is left after a while is killed."""
        if not self.server:
            return
        started, self.server = [self.server, *self.server.children(recursive=True)], None
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGINT)
        for survivor in psutil.wait_procs(started, timeout=20)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()

    def query(self, text):
        body = json.dumps({"query": text}).encode()
        request = urllib.request.Request(
            f"{self.address}/graphql", body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)["data"]

    def is_up(self):
        with suppress(OSError):
            return self.statuses()

    def statuses(self):
        nodes = self.query("{assetNodes {assetKey {path} staleStatus}}")["assetNodes"]
        return {"/".join(node["assetKey"]["path"]): node["staleStatus"] for node in nodes}

    def runs(self):
        return self.query("{runsOrError {... on Runs {results {id status}}}}")["runsOrError"]["results"]

    def idle(self):
        return all(run["status"] in FINISHED for run in self.runs())

    def asset(self, name, fields):
        path = json.dumps(name.split("/"))
        return self.query(
            f"{{assetNodeOrError(assetKey: {{path: {path}}}) {{... on AssetNode {{{fields}}}}}}}"
        )["assetNodeOrError"]

    def materializations(self, name):
        """Oldest first."""
        return self.asset(name, "assetMaterializations {partition runId}")["assetMaterializations"][::-1]

    def open(self, path):
        self.page.goto(self.address + path)

    def see(self, text, **options):
        self.page.get_by_text(text, **options).first.wait_for()

    def see_in_dialog(self, key, text):
        """Opens an entry of the asset's metadata. Neither it nor the page may need to scroll sideways."""
        row = self.page.get_by_role("row").filter(has=self.page.get_by_text(key, exact=True))
        row.get_by_text("Show Markdown").click()
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_text(text).first.wait_for()
        assert self.page.evaluate(_SCROLLING_SIDEWAYS) == []
        assert dialog.bounding_box()["width"] <= self.page.viewport_size["width"]
        self.page.keyboard.press("Escape")
        dialog.wait_for(state="hidden")

    def see_sensor_say(self, text):
        eventually(lambda: text in self.sensor_says())
        self.open("/locations/lm_assets.definitions/sensors/default_follow_files")
        link, button = (self.page.get_by_role(role, name="0 runs requested") for role in ("link", "button"))
        link.or_(button).first.click()
        self.see(text)

    def reload(self):
        self.query(f"mutation {{reloadRepositoryLocation({_LOCATION}) {{__typename}}}}")

    def sensor(self, fields):
        found = self.query(f"{{sensorOrError(sensorSelector: {_SENSOR}) {{... on Sensor {{{fields}}}}}}}")
        return found["sensorOrError"]

    def sensor_says(self):
        ticks = self.sensor("sensorState {ticks(limit: 3) {skipReason}}")["sensorState"]["ticks"]
        return next((tick["skipReason"] for tick in ticks if tick["skipReason"]), "")

    def follow_files(self, on):
        stop = f'stopSensor(id: "{self.sensor("id")["id"]}")'
        self.query(f"mutation {{{f'startSensor(sensorSelector: {_SENSOR})' if on else stop} {{__typename}}}}")

    def backfill(self, partitions):
        chosen = f'assetSelection: [{{path: ["packed_shards"]}}], partitionNames: {json.dumps(partitions)}'
        self.query(f"mutation {{launchPartitionBackfill(backfillParams: {{{chosen}}}) {{__typename}}}}")

    def latest_backfill(self):
        fields = "... on PartitionBackfills {results {id status}}"
        found = self.query(f"{{partitionBackfillsOrError(limit: 1) {{{fields}}}}}")
        return next(iter(found["partitionBackfillsOrError"]["results"]), None)

    def terminate(self, run):
        self.open(f"/runs/{run}")
        self.page.get_by_role("button", name="Terminate").click()
        self.page.get_by_role("dialog").get_by_role("button", name="Terminate").click()

    def launch(self, asset):
        """Clicks "Materialize", and gives the run's id."""
        before = {run["id"] for run in self.runs()}
        self.open(f"/assets/{asset}")
        self.page.get_by_role("button", name="Materialize").first.click()

        def launched():
            # The UI asks first where something upstream was never materialized.
            if (confirm := self.page.get_by_role("button", name="Confirm")).is_visible():
                confirm.click()
            return {run["id"] for run in self.runs()} - before

        (run,) = eventually(launched)
        return run

    def outcome(self, run):
        def status():
            return next(own["status"] for own in self.runs() if own["id"] == run)

        eventually(lambda: status() in FINISHED)
        return status()


@contextmanager
def chromium():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


@contextmanager
def running_ui(folder):
    with chromium() as browser:
        page = browser.new_page(viewport=WIDE)
        page.set_default_timeout(90_000)
        ui = Ui(folder, page)
        try:
            ui.start()
            yield ui
        finally:
            ui.stop()
