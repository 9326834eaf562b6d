"""Images through real servers and clients, against transformers."""

import base64
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import anthropic
import numpy as np
import openai
import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from slotline.server.checkpoints.images import ImageEncoder
from slotline.server.engine.scheduler import admission
from slotline.server.generation.images import decode
from slotline.v1.tokenizer_pb2 import TokenizeRequest
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.engine.test_memory import serving
from tests.engine.test_whole_path import pool_of_nan  # noqa: F401
from tests.manual import aimed_at, blocks, each
from tests.models.seeing import IMAGE_ID, NAMES, encoded, noise, seeing
from tests.serving import serve, serve_process, wait_until

from .helpers import refused

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe the image."
WORDS = " ".join(f"w{40 + 7 * n}" for n in range(20))
ONE, TWO, THREE = noise(1, 40, 24), noise(2, 23, 57), noise(3, 64, 64)


def user(*parts):
    files = [encoded(part) if isinstance(part, Image.Image) else part for part in parts]
    return {
        "role": "user",
        "parts": [{"text": p} if isinstance(p, str) else {"image": {"data": p}} for p in files],
    }


def ask(server, *parts, new_tokens=20, later=()):
    chat = {"messages": [user(*parts), *later]}
    stopping = {"ignore_eos": True, "token_ids": [IMAGE_ID], "min_new_tokens": new_tokens}
    prompt = list(server.tokenizer.Tokenize(TokenizeRequest(chat=chat)).token_ids)
    call = server.submit(chat=chat, max_new_tokens=new_tokens, stopping=stopping, output={"logprobs": True})
    return prompt, [part for part in parts if not isinstance(part, str)], call


def errors(model, asked, other=None):
    """Of the server's logprobs, or of another oracle's."""
    found = []
    for prompt, images, call in asked:
        answer = list(call.result().token_ids)
        ours = torch.tensor([entry.logprob for entry in call.result().logprobs])
        ours = ours if other is None else other.answer_logprobs(prompt, images, answer)
        found.append(ours - model.answer_logprobs(prompt, images, answer))
    return torch.cat(found).abs()


def mixed_batch(server, new_tokens=20):
    """The second and the last have equal ids, and other pictures."""
    turns = [(WORDS,), (WORDS, ONE, "a b"), (THREE, "c", TWO, ONE, WORDS), (WORDS, noise(4, 40, 24), "a b")]
    return [ask(server, *parts, new_tokens=new_tokens) for parts in turns]


@pytest.mark.parametrize("name", NAMES)
def test_each_family_matches_transformers(name, monkeypatch):
    monkeypatch.setattr(admission, "_FIRST_GUESS", 2)  # so that answers outgrow the pool
    model, encodings, encode = seeing(name), [], ImageEncoder.encode
    monkeypatch.setattr(ImageEncoder, "encode", lambda self, p: encodings.append(p.digest) or encode(self, p))
    step = {"gemma3": 27, "gemma4": 81}.get(name, 13)  # The others' steps are shorter than a picture too.
    with serving(model.folder, "cpu", 500, "--step-tokens", step, "--speculate", "ngram") as server:
        assert server.health().model.accepts_images
        asked = mixed_batch(server)
        assert asked[1][0] == asked[3][0] and asked[1][2].result().logprobs != asked[3][2].result().logprobs
        server.wait_until_idle()

        asked.append(ask(server, WORDS, WORDS, THREE))
        asked[-1][2].result()
        encodings.clear()
        asked.append(
            ask(server, WORDS, WORDS, THREE, later=[{"role": "assistant", "content": "a"}, user("b")])
        )
        last_token = max(at for at, token in enumerate(asked[-1][0]) if token == IMAGE_ID)
        assert asked[-1][2].result().usage.cached_prompt_tokens > last_token and not encodings

        crowded = [ask(server, noise(n, 30, 30), "a", new_tokens=120) for n in range(10, 15)]
        assert any(call.result().usage.preemptions for _, _, call in crowded)
        server.wait_until_idle()
    assert errors(model, asked + crowded).max() < 1e-4


def test_two_ranks():
    model = seeing("qwen3-vl")
    with serve_process(model.folder, "--device", "cpu", "--kv-slots", 500, "--tensor-parallel", 2) as server:
        assert errors(model, mixed_batch(server)).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(name, monkeypatch):
    import triton

    model, compiled = seeing(name), []
    with serving(model.folder, "cuda", 2000, "--step-tokens", 96) as server:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        asked = mixed_batch(server, 60) + [ask(server, noise(n, 9 * n, 50), "a") for n in range(1, 9)]
        ours = errors(model, asked).mean()
    assert compiled == []
    assert ours <= 1.5 * errors(model, asked, replace(model, oracle=model.cast(torch.bfloat16).oracle)).mean()


def drawn(colour, shape):
    image = Image.new("RGB", (320, 240), "white")
    getattr(ImageDraw.Draw(image), shape)((90, 50, 230, 190), fill=colour)
    return image


@pytest.fixture(scope="module")
def smol_folder(tmp_path_factory):
    """As published, but an image is one tile and not thirteen, which would take a CPU a minute."""
    folder, published = (
        tmp_path_factory.mktemp("smolvlm"),
        snapshot_download(SMOL_VLM, allow_patterns=["*.json", "model.safetensors"]),
    )
    shutil.copytree(published, folder, dirs_exist_ok=True)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"do_image_splitting": False}))
    return folder


@pytest.fixture(scope="module")
def smol(smol_folder):
    with serving(smol_folder, "cpu", 2000, "--http", "127.0.0.1:0", "--served-name", "smol") as server:
        yield server


def test_smolvlm_describes_pictures_with_transformers_logprobs(smol, smol_folder):
    oracle = AutoModelForImageTextToText.from_pretrained(smol_folder, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(smol_folder)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    for colour, shape, word in (("red", "ellipse", "circle"), ("blue", "rectangle", "square")):
        image = drawn(colour, shape)
        answer = smol.generate(
            chat={"messages": [user(image, QUESTION)]}, max_new_tokens=24, output={"logprobs": True}
        )
        assert colour in answer.text.lower() and word in answer.text.lower()
        inputs, count = processor(text=text, images=[image], return_tensors="pt"), len(answer.token_ids)
        ids = torch.cat((inputs["input_ids"], torch.tensor([answer.token_ids[:-1]])), dim=1)
        with torch.inference_mode():
            rows = (
                oracle(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -count:].log_softmax(-1)
            )
        expected = rows[range(count), list(answer.token_ids)].tolist()
        assert [entry.logprob for entry in answer.logprobs] == pytest.approx(expected, abs=1e-3)


def test_smolvlms_tiles_are_spelled_as_its_processor_spells_them():
    processor, image = AutoProcessor.from_pretrained(SMOL_VLM), drawn("red", "ellipse")
    turn = {"role": "user", "content": [{"type": "text", "text": "See:"}, {"type": "image"}]}
    expected = processor(
        text=processor.apply_chat_template([turn], add_generation_prompt=True), images=[image]
    )
    with serve(SMOL_VLM, "--device", "cpu", "--kv-slots", 2000) as server:
        found = server.tokenizer.Tokenize(TokenizeRequest(chat={"messages": [user("See:", image)]}))
    assert list(found.token_ids) == expected["input_ids"][0]


def test_every_client_sends_a_picture_and_tools_return_them(smol, tmp_path):
    data = encoded(drawn("red", "ellipse"))
    own = smol.generate(chat={"messages": [user(data, QUESTION)]}, max_new_tokens=12)
    text, client = (
        base64.b64encode(data).decode(),
        openai.OpenAI(base_url=f"http://{smol.http}/v1", api_key="-"),
    )
    url = f"data:image/png;base64,{text}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    chat = client.chat.completions.create(
        model="smol", messages=[{"role": "user", "content": content}], max_tokens=12
    )
    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    response = client.responses.create(
        model="smol", input=[{"role": "user", "content": content}], max_output_tokens=12
    )
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}}
    messages = anthropic.Anthropic(base_url=f"http://{smol.http}", api_key="-").messages
    turns = [{"role": "user", "content": [block, {"type": "text", "text": QUESTION}]}]
    message = messages.create(model="smol", messages=turns, max_tokens=12)
    (tmp_path / "a.png").write_bytes(data)
    command = [
        sys.executable,
        "-m",
        "slotline.server",
        "chat",
        "--target",
        smol.target,
        "--max-new-tokens",
        "12",
    ]
    printed = subprocess.check_output([*command, "--image", tmp_path / "a.png"], input=QUESTION, text=True)
    texts = (chat.choices[0].message.content, response.output_text, message.content[0].text, printed)
    assert {text.strip() for text in texts} == {own.text.strip()}

    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    turns = [
        {"role": "user", "content": "Take a screenshot."},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "screenshot", "input": {}}],
        },
        {"role": "user", "content": [result, {"type": "text", "text": "What colour is the circle?"}]},
    ]
    assert "red" in messages.create(model="smol", messages=turns, max_tokens=24).content[0].text.lower()
    block["source"]["data"] = text[:200]
    with pytest.raises(anthropic.BadRequestError, match=r"messages.2..content.0..content.0. is not a whole"):
        messages.create(model="smol", messages=turns, max_tokens=1)


@each(blocks("python"), "photo")
def test_the_manuals_example(smol, example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    drawn("red", "ellipse").save("photo.jpg")
    exec(aimed_at(smol, example), {})
    assert "red" in capsys.readouterr().out


def test_an_abort_is_answered_while_an_image_is_encoded(smol):
    call = smol.submit(request_id="slow", chat={"messages": [user(*[noise(n, 64, 64) for n in range(9)])]})
    wait_until(lambda: smol.health().load.running_requests)
    assert smol.abort("slow").aborted and smol.is_idle() and not call.result().token_ids


def test_text_that_spells_a_placeholder_stays_text(smol):
    image = smol.tokenizer.Tokenize(TokenizeRequest(prompt="<image>")).token_ids[-1]
    messages = [{"role": "system", "content": "<image>"}, user("<image>", ONE, "<image><image>")]
    for allowed in (False, True):
        chat = {"messages": messages, "allow_special_tokens": allowed}
        assert list(smol.tokenizer.Tokenize(TokenizeRequest(chat=chat)).token_ids).count(image) == 64


def test_pictures_are_seen_as_a_viewer_shows_them():
    upright, exif = np.array(drawn("black", "ellipse").crop((0, 0, 200, 120))), Image.Exif()
    exif[0x0112] = 6  # The camera was on its side.
    image, grey = Image.fromarray(upright), Image.fromarray(upright[..., 0])
    clear = Image.fromarray(np.dstack((0 * upright, 255 - upright[..., 0])))
    for data in (
        encoded(image.rotate(90, expand=True), "JPEG", exif=exif),
        encoded(image.convert("CMYK"), "JPEG"),
        encoded(clear),
        encoded(clear, "WEBP"),
        encoded(clear, "GIF"),
        encoded(grey),
        encoded(Image.fromarray(upright[..., 0].astype(np.uint16) * 255 + 200)),
        encoded(image, "GIF", save_all=True, append_images=[noise(0, 200, 120)]),
    ):
        assert np.abs(np.array(decode("image", data), float) - upright).mean() < 3


@pytest.mark.parametrize("name", NAMES)
def test_very_small_and_very_thin_pictures(name):
    with serving(seeing(name).folder, "cpu", 512) as server:
        for size in ((1, 1), (5, 3), (3, 9), (20_000, 1), (2, 900)):
            assert len(ask(server, noise(0, *size), new_tokens=1)[2].result().token_ids) == 1


def test_bad_images_are_refused_by_their_part(smol):
    huge = encoded(Image.new("1", (8000, 8000)))
    for parts, phrase in (
        (["a", b"junk"], "chat.messages[0].parts[1] is not a whole PNG"),
        ([encoded(THREE)[:-500]], "parts[0] is not a whole PNG"),
        ([encoded(ONE, "BMP")], "parts[0] is not a whole PNG"),
        ([huge[:200]], "has over 50000000 pixels"),
        ([b"junk"] * 65, "has 65 images; the limit is 64"),
    ):
        with refused("INVALID_ARGUMENT", phrase):
            smol.generate(chat={"messages": [user(*parts)]})
    with refused("INVALID_ARGUMENT", "only a user or a tool"):
        smol.generate(chat={"messages": [user(ONE) | {"role": "system"}]})
    with serving(seeing("gemma3").folder, "cpu", 99, "--no-images") as server:
        assert not server.health().model.accepts_images
        with refused("FAILED_PRECONDITION", "parts[0] is an image, and this model cannot see"):
            server.generate(chat={"messages": [user(ONE)]})
