"""Images in a chat's prompt: the placeholders against transformers' processors, and the tokenizer's stages."""

import random
from types import SimpleNamespace

import pytest
import transformers

from tests.servers import until
from tests.vision_models import (
    CLOSER,
    IMAGE,
    IMAGE_ID,
    OPENER,
    TEMPLATE,
    file_of,
    image_processor,
    random_picture,
    save_vision_model,
)
from tokenbus_common.errors import RequestError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.protocol.control import HUB, Welcome
from tokenbus_common.protocol.images import DIGEST_URL_PREFIX, GetImage, ImageBytes
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Cancel, Encode, Failed, Submit
from tokenbus_common.settings import ModelSettings, ModelSource, SharedSettings
from tokenbus_tokenizer.core import Tokenizer
from tokenbus_tokenizer.input_processor import InputProcessor


def image(digest):
    return {"type": "image_url", "image_url": {"url": DIGEST_URL_PREFIX + digest}}


def encode_message(messages, attempt=0, sizes=(), **sampling):
    request = InferenceRequest(chat={"messages": messages}, sampling=sampling)
    route = Route(request_id="", attempt=attempt, gateway="gateway", detokenizer="detokenizer")
    return Encode(route=route, request=request, recovery_timeout=9, image_sizes=dict(sizes))


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts],
    }


def open_processor(folder, **settings):
    files = ModelFiles(str(folder), None)
    return InputProcessor(files, read_model_info(files, "model", ModelSettings(**settings)))


def process(processor, messages, sizes=(("aa", (40, 40)), ("bb", (16, 16))), **sampling):
    message = encode_message(messages, sizes=sizes, **sampling)
    return processor.process(message, processor.render(message.request))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    save_vision_model(folder, "qwen3_vl")
    return folder


def transformers_text(model_type, picture):
    """What the family's own processor writes for the picture, from the pixels that it has really scaled."""
    processor = image_processor(model_type)
    inputs = processor(images=[picture], **({"return_row_col_info": True} if model_type == "idefics3" else {}))
    stand_in = SimpleNamespace(
        image_processor=processor,
        image_token=IMAGE,
        boi_token=OPENER,
        eoi_token=CLOSER,
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        image_seq_len=16,
    )
    processor_class = {"idefics3": "Idefics3Processor", "gemma4": "Gemma4Processor", "qwen3_vl": "Qwen3VLProcessor"}
    module = __import__(f"transformers.models.{model_type}.processing_{model_type}", fromlist=["*"])
    text = getattr(module, processor_class[model_type]).replace_image_token(stand_in, inputs, 0)
    return OPENER + text + CLOSER if model_type == "qwen3_vl" else text


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl"])
def test_the_placeholders_follow_from_the_size_as_in_transformers(tmp_path, model_type):
    save_vision_model(tmp_path, model_type)
    processor = open_processor(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    rng = random.Random(0)
    for size in [
        (1, 1),
        (96, 32),
        (33, 96),
        (3, 300),
        *((rng.randint(1, 200), rng.randint(2, 200)) for _ in range(150)),
    ]:
        submit = process(processor, [user(image("aa"))], sizes={"aa": size})
        expected = transformers_text(model_type, random_picture(*size))
        assert tokenizer.decode(submit.prompt_token_ids) == f"[user]{expected}[assistant]", size
        (shown,) = submit.images
        assert (
            submit.prompt_token_ids[shown.start : shown.end].count(IMAGE_ID)
            == shown.num_tokens
            == expected.count(IMAGE)
        )


def test_each_image_keeps_its_digest_where_the_history_is_reordered(qwen):
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in ("first", "second")]
    messages = [
        user("Look twice."),
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "second", "content": [image("bb")]},
        {"role": "tool", "tool_call_id": "first", "content": [image("aa")]},
    ]
    submit = process(open_processor(qwen), messages)
    assert [(each.digest, each.grid) for each in submit.images] == [("aa", (5, 5)), ("bb", (2, 2))]


def test_a_chat_with_images_may_have_reasoning_that_the_template_takes_as_a_part(qwen, tmp_path):
    thinking = "{% elif part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]{% else %}"
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATE.replace("MARKER", OPENER + IMAGE + CLOSER).replace("{% else %}", thinking))
    messages = [user(image("aa")), {"role": "assistant", "reasoning": "Hm.", "content": "A cat."}, user("Sure?")]
    prompt = open_processor(qwen, chat_template=template).render(encode_message(messages).request)
    assert "[assistant][THINK]Hm.[/THINK]A cat.[user]" in prompt


def test_max_image_tokens_scales_an_image_down(qwen):
    (shown,) = process(open_processor(qwen, max_image_tokens=16), [user(image("aa"))]).images
    assert shown.grid == (4, 4)


@pytest.mark.parametrize("text", [IMAGE, OPENER + IMAGE + CLOSER, "[[image:aa]]", "[[image:cc]]"])
def test_text_cannot_pass_for_an_image(qwen, text):
    with pytest.raises(RequestError, match="image"):
        process(open_processor(qwen), [user(image("aa"), text)])


def test_a_truncation_drops_an_image_whole_or_is_refused(qwen):
    processor = open_processor(qwen)
    messages = [user(image("aa"), "and", image("bb"))]
    (shown,) = process(processor, messages, truncate_prompt_tokens=19).images
    assert (shown.digest, shown.start, shown.end) == ("bb", 3, 7)
    with pytest.raises(RequestError, match="cut an image"):
        process(processor, messages, truncate_prompt_tokens=30)


def test_the_tokenizer_pulls_an_image_once_and_names_a_bad_one(qwen):
    tokenizer = Tokenizer(ModelSource())
    info = read_model_info(ModelFiles(str(qwen), None), "model", ModelSettings())
    tokenizer.receive(HUB, Welcome(model=info, settings=SharedSettings()), 0)
    files = {"aa": file_of(random_picture(40, 24)), "bb": b"no picture"}
    pulled = []

    def outcome(now=0):
        for _, sent in tokenizer.tick(now):
            if not isinstance(sent, GetImage):
                return sent
            pulled.append(sent.digest)
            tokenizer.receive("gateway", ImageBytes(digest=sent.digest, data=files.get(sent.digest)), now)
        return None

    try:
        tokenizer.receive("gateway", encode_message([user(image("aa"), image("aa"))]), 0)
        submit = until(outcome)
        assert isinstance(submit, Submit)
        assert [each.grid for each in submit.images] == [(3, 5), (3, 5)]
        tokenizer.receive("gateway", encode_message([user(image("aa"), image("bb"))], attempt=1), 0)
        assert until(outcome).message == "image 2 of 2: it is no PNG, JPEG, WebP or GIF file"
        assert pulled == ["aa", "bb"]

        for attempt in (2, 3):
            tokenizer.receive("gateway", encode_message([user(image("cc"))], attempt), 0)
        assert outcome() is None
        tokenizer.receive("gateway", Cancel(attempt=2), 0)
        assert outcome(now=31) == Failed(attempt=3, code="unavailable", message="the gateway did not send an image")
        assert tokenizer.poll_timeout() > 1
    finally:
        tokenizer.close()
