"""A whole server on a GGUF file."""

import re

import pytest

from tests.gguf_files import SIZES_WITH_WHOLE_BLOCKS, convert, save_storable_model


@pytest.mark.slow
def test_a_split_quantized_file_serves_by_itself_on_two_ranks(processes, tmp_path):
    contents = convert(save_storable_model(tmp_path / "source", **SIZES_WITH_WHOLE_BLOCKS))
    contents.with_random_blocks(["Q4_K", "Q6_K", "Q8_0"]).write(tmp_path / "model.gguf", split_max_tensors=20)
    first_part = min(tmp_path.glob("*.gguf"))
    server = processes.gateway("serve", first_part, "--device", "cpu", "--tensor-parallel", 2).ready()
    body = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"regex": "[a-z]{5}é"}}
    reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    assert reply["usage"]["prompt_tokens"] == len("user: Hi\nassistant:")
    assert re.fullmatch("[a-z]{5}é", reply["choices"][0]["message"]["content"])
    assert reply["choices"][0]["finish_reason"] == "stop"
