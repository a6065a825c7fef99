"""The Bench tab's routes, called as its scripts call them."""

import json

from starlette.applications import Starlette
from starlette.testclient import TestClient

from tests.support.servers import eventually
from tests.support.toy import MEDIA
from ui.bench.routes import bench_routes

RED, BLACK = MEDIA / "red-top.png", MEDIA / "black-bottom.webp"


DESCRIBE = "Describe the picture."


class Page(TestClient):
    def __init__(self, bench):
        routes = Starlette(routes=bench_routes(bench))

        async def as_its_owner(scope, receive, send):
            await routes(scope | {"state": {"owner": ""}}, receive, send)

        super().__init__(as_its_owner, base_url="http://127.0.0.1/page/bench/")
        self.bench = bench

    def drop(self, tray, name, source):
        return self.post(f"trays/{tray}/files", params={"path": name}, content=source.read_bytes()).json()

    def tray(self, *sources):
        tray = self.post("trays").json()
        for source in sources:
            self.drop(tray, source.name, source)
        return tray

    def ended(self, response):
        assert response.is_success, response.text
        eventually(lambda: not self.bench.running(""))
        return response.json()

    def start(self, kind="batch", **order):
        return self.post("runs", json={"kind": kind, "question": DESCRIBE, "variants": [{}]} | order)

    def run(self, kind="batch", **order):
        return self.ended(self.start(kind, **order))

    def view(self, run):
        return self.get(f"runs/{run}").json()

    def rows(self, run):
        return [json.loads(line) for line in self.get(f"runs/{run}/export/results.jsonl").text.splitlines()]

    def as_shown(self, run):
        paths = ("export/results.jsonl", "export/results.run.json", "export/report.html", "pictures/0?side=96")
        return self.view(run)["html"], *(self.get(f"runs/{run}/{path}").content for path in paths)


COLUMNS = "shop, date, total, paid: yes/no"


SURE = {"shop": "=1+1", "date": "4 May 2026", "total": 12.5, "paid": True}


def answering(script, first, *others):
    script.say(json.dumps(first), then=map(json.dumps, others), doubts={"7": 0.3})


def files_of(page, run):
    return {file["name"]: file for file in page.get(f"runs/{run}/grid").json()["files"]}


def texts(file):
    return [[cell["text"] for cell in line] for line in file["lines"]]


def correct(page, run, name, column, text, item=0):
    case = files_of(page, run)[name]["case"]
    return page.post(f"runs/{run}/correct", json={"case": case, "item": item, "column": column, "text": text})
