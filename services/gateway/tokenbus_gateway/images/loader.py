"""Obtains the files of a chat's images, in a task of the event loop, and reports to the request table."""

import asyncio
import io
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.protocol.images import image_digest
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.images.data_url import decode_in_slices, is_data_url
from tokenbus_gateway.images.download import download
from tokenbus_gateway.images.limits import ImageError, check_sizes
from tokenbus_gateway.images.store import ChatImages

DOWNLOAD_SECONDS = 30.0  # for all the images of a request, with the wait for a turn
MAX_DOWNLOADS = 64  # at once
MAX_TENANT_DOWNLOADS = 32


class ImageLoader:
    """Its `start` is the table's `load_images`. A chat's images are loaded one after the other."""

    def __init__(self, table: RequestTable) -> None:
        self._table = table
        self._store = table.images
        self._decoding_turn = asyncio.Lock()
        self._downloads = asyncio.Semaphore(MAX_DOWNLOADS)
        self._tenant_downloads: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_TENANT_DOWNLOADS)
        )

    def start(self, images: ChatImages) -> None:
        images.cancel_loading = asyncio.create_task(self._load_and_report(images)).cancel

    async def _load_and_report(self, images: ChatImages) -> None:
        failure = None
        try:
            await self._load_all(images)
        except ImageError as error:
            failure = error.at(len(images.digests), len(images.urls))
        except RequestError as error:
            failure = error
        except Exception:  # The requests would otherwise wait forever.
            log.exception("loading an image failed")
            failure = RequestError("an image could not be loaded", "internal")
        self._table.on_images_loaded(images, failure)

    async def _load_all(self, images: ChatImages) -> None:
        deadline = asyncio.get_running_loop().time() + DOWNLOAD_SECONDS
        downloaded: dict[str, bytes] = {}  # by URL
        num_earlier_bytes = 0
        for url in images.urls:
            if is_data_url(url):
                data = await self._read(self._decode(url), images, num_earlier_bytes)
            elif url in downloaded:
                data = downloaded[url]
                check_sizes(len(data), num_earlier_bytes + len(data))
            else:
                data = await self._download(url, images, num_earlier_bytes, deadline)
                downloaded[url] = data
            num_earlier_bytes += len(data)
            digest = await asyncio.to_thread(image_digest, data)  # hashlib releases the GIL.
            self._store.add(images, digest, data)
        if images.pinned_digest not in (None, images.digest):
            raise RequestError("an image's URL now gives another file than when the reply began")

    async def _decode(self, url: str) -> AsyncGenerator[bytes, None]:
        """Decoding holds the GIL. So all requests together decode one slice for each turn of the event loop."""
        slices = decode_in_slices(url)
        while True:
            async with self._decoding_turn:
                chunk = next(slices, None)
                await asyncio.sleep(0)
            if chunk is None:
                return
            yield chunk

    async def _download(self, url: str, images: ChatImages, num_earlier_bytes: int, deadline: float) -> bytes:
        try:
            async with asyncio.timeout_at(deadline), self._tenant_downloads[images.tenant], self._downloads:
                return await self._read(download(url, self._store.allowed_hosts), images, num_earlier_bytes)
        except TimeoutError:
            raise ImageError(f"the request's downloads took longer than the limit of {DOWNLOAD_SECONDS:g} s") from None

    async def _read(self, chunks: AsyncGenerator[bytes, None], images: ChatImages, num_earlier_bytes: int) -> bytes:
        """Each chunk is held against the limits before it is kept."""
        num_url_bytes = sum(map(len, images.urls))
        with io.BytesIO() as file:
            async with aclosing(chunks):
                async for chunk in chunks:
                    num_file_bytes = file.tell() + len(chunk)
                    check_sizes(num_file_bytes, num_earlier_bytes + num_file_bytes)
                    self._store.reserve(images, num_url_bytes + num_earlier_bytes + num_file_bytes)
                    file.write(chunk)
            if not file.tell():
                raise ImageError("it is empty")
            return file.getvalue()
