"""Download every release of a package from pip's index, without installing or building it."""

import re
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from html import unescape
from pathlib import Path

from packaging.version import Version


@cache
def index_url() -> str:
    """Return the index that pip is configured to use. Its help text has the value in force."""
    command = [sys.executable, "-m", "pip", "download", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.search(r"--index-url .*?\(default\s+(.*?)\)", text, re.DOTALL)
    assert found, "pip's help does not name its index"
    return "".join(found[1].split()).rstrip("/")


@cache
def _links(package: str) -> list[str]:
    page = f"{index_url()}/{package}/"
    with urllib.request.urlopen(page, timeout=180) as response:
        links = re.findall(r'href="([^"#]+)', response.read().decode())
    return [urllib.parse.urljoin(page, unescape(link)) for link in links]


def release_urls(package: str) -> dict[str, str]:
    """Return a file of each final release, oldest first: its wheel, or else its sdist."""
    urls: dict[str, str] = {}
    for ending in (r"-py3-none-any\.whl", r"\.tar\.gz", r"-[^/]*\.whl"):
        for link in _links(package):
            if found := re.search(
                rf"/{package.replace('-', '[-_]')}-(\d+(?:\.\d+)+){ending}$", link
            ):
                urls.setdefault(found[1], link)
    return {version: urls[version] for version in sorted(urls, key=Version)}


def download(package: str, first: str, folder: Path, end: str = "9999") -> dict[str, Path]:
    """Return the archive of each release from `first` up to `end`. `folder` caches them."""

    def fetch(url: str) -> Path:
        path = folder / url.rpartition("/")[2]
        if not path.exists():
            partial = path.with_suffix(".part")
            with urllib.request.urlopen(url, timeout=180) as response, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
            partial.rename(path)
        return path

    folder.mkdir(parents=True, exist_ok=True)
    listed = release_urls(package).items()
    urls = {v: url for v, url in listed if Version(first) <= Version(v) < Version(end)}
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(urls, pool.map(fetch, urls.values()), strict=True))
