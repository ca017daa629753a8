"""The image files of the open requests, by digest, and the memory that they take."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenbus_common.digest import json_digest
from tokenbus_common.errors import RequestError
from tokenbus_common.fairness import leaves_room_for_others
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.request import Chat
from tokenbus_gateway.images import limits
from tokenbus_gateway.images.allowed_hosts import AllowedHosts
from tokenbus_gateway.images.data_url import is_data_url, min_file_bytes


@dataclass(eq=False)
class ChatImages:
    """The images of one chat. The choices of an HTTP request share the chat, and so this."""

    chat: Chat  # as the client sent it
    urls: list[str]
    tenant: str
    pinned_digest: str | None  # what `digest` was on the gateway that began the reply
    digests: list[str] = field(default_factory=list)  # of the files that are loaded so far
    num_requests: int = 0
    num_bytes: int = 0  # of memory
    cancel_loading: Callable[[], object] | None = None  # set once the loading has started

    @property
    def is_loaded(self) -> bool:
        return len(self.digests) == len(self.urls)

    @property
    def digest(self) -> str:
        """Of all the files, in their order."""
        return json_digest(self.digests)


class ImageStore:
    """Keeps a file for as long as a request that has it is open. Every refusal is a RequestError."""

    def __init__(self) -> None:
        self.allowed_hosts = AllowedHosts([])
        self._keeps_room = False
        self._files: dict[str, bytes] = {}  # by digest, as is the next
        self._ref_counts: Counter[str] = Counter()
        self._by_chat_id: dict[int, ChatImages] = {}  # Each entry holds its chat, so no id is used again meanwhile.
        self._num_bytes: Counter[str] = Counter()  # by tenant

    def configure(self, plan: GatewayPlan, *, keeps_room: bool) -> None:
        self.allowed_hosts = AllowedHosts(plan.settings.allowed_media_domains)
        self._keeps_room = keeps_room

    def get(self, digest: str) -> bytes | None:
        return self._files.get(digest)

    def acquire(self, chat: Chat, tenant: str, pinned_digest: str | None) -> ChatImages:
        """Check the chat's images, and count one more request that has them until `release`."""
        images = self._by_chat_id.get(id(chat))
        if images is None:
            limits.check_roles(chat)
            urls = [part.image_url.url for part in chat.image_parts]
            images = ChatImages(chat, urls, tenant, pinned_digest)
            num_file_bytes = self._check_urls(urls)
            self.reserve(images, sum(map(len, urls)) + num_file_bytes)
            self._by_chat_id[id(chat)] = images
        images.num_requests += 1
        return images

    def reserve(self, images: ChatImages, num_bytes: int) -> None:
        """Raise the memory that the images count for to `num_bytes`."""
        num_new_bytes = num_bytes - images.num_bytes
        if num_new_bytes <= 0:
            return
        num_free_bytes = limits.MAX_OPEN_IMAGE_BYTES - self._num_bytes.total()
        if num_new_bytes > num_free_bytes:
            cause = f"the images of the open requests would pass the limit of {limits.MAX_OPEN_IMAGE_BYTES} bytes"
            raise RequestError(cause, "overloaded")
        is_resumed = images.pinned_digest is not None
        leaves_room = leaves_room_for_others(self._num_bytes[images.tenant], num_new_bytes, num_free_bytes)
        if self._keeps_room and not is_resumed and not leaves_room:
            raise RequestError("the rest of the memory for images is kept for other tenants", "overloaded")
        self._num_bytes[images.tenant] += num_new_bytes
        images.num_bytes = num_bytes

    def add(self, images: ChatImages, digest: str, data: bytes) -> None:
        """Keep the chat's next file."""
        self._files.setdefault(digest, data)
        self._ref_counts[digest] += 1
        images.digests.append(digest)

    def release(self, images: ChatImages) -> None:
        images.num_requests -= 1
        if images.num_requests:
            return
        if images.cancel_loading:
            images.cancel_loading()
        del self._by_chat_id[id(images.chat)]
        self._num_bytes[images.tenant] -= images.num_bytes
        for digest in images.digests:
            self._ref_counts[digest] -= 1
            if not self._ref_counts[digest]:
                del self._ref_counts[digest]
                del self._files[digest]

    def _check_urls(self, urls: list[str]) -> int:
        """Returns a low estimate of the files' bytes."""
        num_request_bytes = 0
        for index, url in enumerate(urls):
            try:
                if is_data_url(url):
                    num_file_bytes = min_file_bytes(url)
                    num_request_bytes += num_file_bytes
                    limits.check_sizes(num_file_bytes, num_request_bytes)
                else:
                    self.allowed_hosts.check(url)
            except limits.ImageError as error:
                raise error.at(index, len(urls)) from None
        return num_request_bytes
