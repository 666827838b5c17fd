"""Reports as headless Chromium lays them out, on a desktop and on a phone."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from fl_app.report import write_report

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

HOSTILE = "</svg></td><img src=x><script>alert(1)</script> $\\frac{ {{7*7}} 病院 " + "x" * 200
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
# A report allows no script, so it is measured from a page that frames it.
MEASURE = """<script>onload = () => {
  const seen = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument;
    page.querySelectorAll("details").forEach(details => details.open = true);
    const boxes = [...page.querySelectorAll("svg")].map(svg => svg.getBoundingClientRect());
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      active: page.querySelectorAll("script, img, link, iframe, [src], a").length,
      widths: boxes.map(box => box.width),
      columns: new Set(boxes.map(box => box.left)).size,
      text: page.body.innerText,
    };
  });
  document.body.innerHTML = "<pre></pre>";
  document.body.firstChild.textContent = JSON.stringify(seen);
}</script>"""


def wide_and_narrow(report, tmp_path):
    source = html.escape(report.read_text())
    frames = "".join(f'<iframe width={w} srcdoc="{source}"></iframe>' for w in (1280, 360))
    page = tmp_path / "frames.html"
    page.write_text(f"<meta charset=utf-8>{MEASURE}{frames}")
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path}/profile", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    views = json.loads(html.unescape(re.search(r"<body><pre>(.*)</pre>", dom, re.DOTALL)[1]))
    for view in views:
        assert (view["overflow"], view["active"]) == (0, 0)
        assert min(view["widths"]) > 250
    return views


def test_a_run_fits_the_screen_and_its_text_stays_text(stored_run, tmp_path):
    left_out = [{"client": HOSTILE, "reason": HOSTILE}]
    record = {"accuracy": 0.5, "loss": 1.0, "metrics": {HOSTILE: 2.0}, "left_out": left_out}
    summary = {
        "metrics": record["metrics"],
        "notes": [HOSTILE],
        "client_results": [{"client": HOSTILE, "examples": 3, "accuracy": 0.5}],
        "census": {
            "classes": [HOSTILE],
            "holdings": [{"client": "a", "examples": 3, "labels": [3]}],
        },
    }
    wide, narrow = wide_and_narrow(write_report(stored_run([record] * 3, summary)), tmp_path)
    assert (len(wide["widths"]), wide["columns"], narrow["columns"]) == (5, 3, 1)
    # The note, the metric's figure and title, the class, the reason, and the client twice.
    assert wide["text"].count(HOSTILE) == 7


def test_a_comparison_fits_the_screen_and_its_text_stays_text(stored_comparison, tmp_path):
    folder = stored_comparison({HOSTILE: [{"accuracy": 0.5}], "plain": [{"accuracy": 0.25}]})
    _, narrow = wide_and_narrow(write_report(folder), tmp_path)
    assert f"The best is {HOSTILE} (50.0%)" in narrow["text"]
