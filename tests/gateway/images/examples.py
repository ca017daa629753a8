"""Chats with images. The gateway decodes no image, so any bytes will do."""

import base64
import hashlib
from contextlib import asynccontextmanager

from tests.gateway.http.serving import serve
from tokenbus_common.settings import GatewaySettings

CHAT = "/v1/chat/completions"
RED = bytes(range(256)) * 3 + b"r"
BLUE = b"blue"


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def digest_url(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def about(*urls, role="user"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": role, "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def urls_of(request):
    return [part.image_url.url for part in request.chat.image_parts]


@asynccontextmanager
async def serve_vision(*, finishes=True, **settings):
    async with serve(finishes=finishes, settings=GatewaySettings(**settings)) as frontend:
        frontend.table.take_images(3)
        yield frontend


async def refusal(frontend, messages, status=400):
    response = await frontend.http.post(CHAT, json={"messages": messages})
    assert response.status_code == status, response.text
    message = response.json()["error"]["message"]
    assert "image" in message
    assert len(message) < 400
    assert not frontend.table.requests
    return message
