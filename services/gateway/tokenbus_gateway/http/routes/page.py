"""The page at / and its files under /page, which need no API key."""

from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse

PAGE_FOLDER = Path(__file__).parent.parent / "page"
# The system's table of types is not used, since a browser refuses a module that has the wrong one.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # A browser would otherwise mix the modules of two releases.
}


def _files_by_path() -> dict[str, Path]:
    files = [file for file in PAGE_FOLDER.rglob("*") if file.suffix in MEDIA_TYPES]
    by_path = {f"/page/{file.relative_to(PAGE_FOLDER).as_posix()}": file for file in files}
    by_path["/"] = by_path.pop("/page/index.html")
    return by_path


FILES_BY_PATH = _files_by_path()
PAGE_PATHS = frozenset(FILES_BY_PATH)


def add_routes(app: FastAPI) -> None:
    for path, file in FILES_BY_PATH.items():
        app.add_route(path, partial(_send_file, file), methods=["GET"], include_in_schema=False)


async def _send_file(file: Path, request: Request) -> FileResponse:
    return FileResponse(file, media_type=MEDIA_TYPES[file.suffix], headers=HEADERS)
