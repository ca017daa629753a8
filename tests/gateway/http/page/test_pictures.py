"""Pictures in the page's chat, in Chromium."""

import base64
import io
import random

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.gateway.http.page.browsing import box, button, chat, in_view, pixels, sees, send
from tests.gateway.http.page.mock_server import model
from tests.model_info import MODEL_INFO
from tokenbus_common.errors import RequestError
from tokenbus_gateway.images.limits import MAX_REQUEST_IMAGE_BYTES, ImageError, check_count, check_sizes

pytestmark = pytest.mark.slow

RED = (255, 0, 0)
SESSION_STORAGE_CHARS = 5 << 20
HAND_OVER_FILE = """(node, [how, name, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), (char) => char.charCodeAt(0))], name));
    const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
    node.dispatchEvent(how === "paste" ? new ClipboardEvent(how, options) : new DragEvent(how, options));
}"""


@pytest.fixture
def server(server):
    server.models = [model("sees"), model("reads")]
    server.vision_models = {"sees"}
    return server


def encoded(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


RED_PNG = encoded(Image.new("RGB", (80, 60), RED))


def hand_over(page, how, name, data):
    box(page).evaluate(HAND_OVER_FILE, [how, name, base64.b64encode(data).decode()])


def choose(page, names, data):
    with page.expect_file_chooser() as chooser:
        button(page, "Add pictures").click()
    chooser.value.set_files([{"name": name, "mimeType": "image/jpeg", "buffer": data} for name in names])


def sent_urls(server):
    parts = server.chat_bodies[-1]["messages"][0]["content"]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def decoded(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(";base64,")[2])))


def test_pasted_and_dropped_pictures_are_sent_in_order_and_come_back_after_an_error(page, server):
    hand_over(page, "paste", "red.png", RED_PNG)
    hand_over(page, "drop", "clear.png", encoded(Image.new("RGBA", (8, 8))))
    hand_over(page, "drop", "unwanted.png", RED_PNG)
    button(page, "Remove unwanted.png").click()
    server.refuse(429, "the queue is full", "overloaded")
    send(page, "What are these?")
    sees(page, "the queue is full")
    in_view(button(page, "Remove red.png"))

    chat(page, server, "What are these?", "Colours")
    assert pixels(page, in_view(page.get_by_alt_text("red.png"))).getpixel((40, 30)) == RED
    assert [decoded(url).convert("RGB").getpixel((0, 0)) for url in sent_urls(server)] == [RED, (255, 255, 255)]
    assert server.chat_bodies[-1]["messages"][0]["content"][-1] == {"type": "text", "text": "What are these?"}


def test_photos_are_upright_and_smaller_and_last_through_a_reload(page, server):
    noise = Image.frombytes("RGB", (1600, 1200), random.Random(0).randbytes(1600 * 1200 * 3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a quarter turn
    names = [f"photo-{index}.jpg" for index in range(6)]
    choose(page, names, encoded(noise, "JPEG", exif=exif))
    chat(page, server, "Look", "Noise")  # at once: Send waits for the pictures
    urls = sent_urls(server)
    assert [decoded(url).size for url in urls] == [(1152, 1536)] * len(names)
    assert sum(map(len, urls)) > SESSION_STORAGE_CHARS

    page.reload()
    in_view(page.get_by_alt_text(names[-1]))
    in_view(button(page, "Add pictures"))
    chat(page, server, "Again", "Still noise")
    is_same = sent_urls(server) == urls  # pytest would take minutes to show a difference
    assert is_same


def test_a_file_that_is_no_picture_is_named(page):
    hand_over(page, "drop", "notes.txt", b"text")
    sees(page, "notes.txt cannot be read as a picture")


def test_a_text_model_takes_no_picture_but_goes_on_with_a_chat_that_has_one(page, server):
    hand_over(page, "paste", "red.png", RED_PNG)
    chat(page, server, "Look", "Red")
    hand_over(page, "paste", "next.png", RED_PNG)
    page.get_by_role("combobox", name="Model").select_option("reads")
    expect(button(page, "Add pictures")).to_be_hidden()
    send(page, "And this?")
    sees(page, "Remove them, or pick another model")
    button(page, "Remove next.png").click()

    chat(page, server, "Which colour?", "You said red")
    assert server.chat_bodies[-1]["messages"][0]["content"] == "[A picture was left out.]\nLook"
    hand_over(page, "paste", "red.png", RED_PNG)
    sees(page, "reads does not take pictures")


def over_the_count():
    with pytest.raises(RequestError) as raised:
        check_count(3, MODEL_INFO.model_copy(update={"max_images": 2}))
    return raised.value


def over_the_bytes():
    with pytest.raises(ImageError) as raised:
        check_sizes(1, MAX_REQUEST_IMAGE_BYTES + 1)
    return raised.value.at(2, 3)


@pytest.mark.parametrize("gateway_error", [over_the_count, over_the_bytes])
def test_too_many_pictures_offer_to_forget_older_messages_if_those_have_any(page, server, gateway_error):
    """The page knows these refusals by their words, so the words are the real gateway's."""
    error = gateway_error()
    forget = button(page, "Forget older messages and go on")
    hand_over(page, "paste", "first.png", RED_PNG)
    chat(page, server, "First", "One")
    chat(page, server, "Second", "Two")
    hand_over(page, "paste", "third.png", RED_PNG)
    server.refuse(400, str(error), error.code)
    send(page, "Third")
    sees(page, "The chat has too many pictures")
    in_view(button(page, "Start a new chat"))

    server.refuse(400, str(error), error.code)
    in_view(forget).click()
    sees(page, "Send fewer at once")
    expect(forget).to_have_count(0)
    in_view(button(page, "Remove third.png"))

    chat(page, server, "Third", "Three")
    *older, last = server.chat_bodies[-1]["messages"]
    assert [message["content"] for message in older] == ["Second", "Two"]
    assert [part["type"] for part in last["content"]] == ["image_url", "text"]
