"""Reads a run's summary and report."""

import base64
import io
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from PIL import Image


class ReportPage(HTMLParser):
    """The tags, URLs and text of a run's report.html."""

    def __init__(self, run_directory):
        super().__init__()
        self.tags = []
        self.urls = []
        self.text = ""
        self.feed(Path(run_directory, "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def read_summary(run_directory):
    return json.loads(Path(run_directory, "summary.json").read_text())


def decode_image_url(url):
    """Return the RGB pixels of a data URL, as floats."""
    encoded = base64.b64decode(url.partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(encoded)).convert("RGB"), float)
