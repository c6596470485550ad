"""Vision-language models, against Transformers, and the images that users bring."""

import base64
import io
import json

import pytest
import torch
import transformers
from PIL import Image
from support.commands import outrider, refusal
from support.internals import image_processor_of, input_processor_of, model_of, scheduler_of
from support.scripted import BUSH, FEW, answer, draft_logits, greedy, token_ids, total
from support.tiny import make_model
from support.tiny_heads import make_head
from support.tiny_mtp import load_target, mtp_logits, random_mtp, save_mtp
from support.tiny_vision import (
    IMAGE_TOKEN,
    TEXT_ONLY,
    about,
    make_image,
    make_vision_model,
    other_model,
    png,
)

from outrider import LLM
from outrider.models.heads.modules import Head
from outrider.text import images as images_module
from outrider.text.image_processor import ImageProcessor
from outrider.text.images import open_image

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_prior")]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def llm(llava):
    return LLM(llava, drafter="none")


def model_inputs(llm, messages, tokens):
    """What Transformers takes for a prompt that goes on with `tokens`."""
    _, pictures = input_processor_of(llm).encode_chat(messages)
    inputs = image_processor_of(llm).inputs(pictures) if pictures else {}
    inputs = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
    for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = (torch.tensor([tokens]) == IMAGE_TOKEN).long()
    return inputs


@pytest.mark.parametrize("model_type", ["llava", "qwen2_5_vl", "qwen3_5", "qwen3_vl", "gemma3"])
def test_images_across_chunks_and_beside_text_give_transformers_logits(tmp_path, monkeypatch, model_type):
    folder = make_vision_model(tmp_path) if model_type == "llava" else other_model(tmp_path, model_type, monkeypatch)
    llm, model = (
        LLM(folder, drafter="ngram", max_num_batched_tokens=29 if "gemma" in model_type else 13),
        load_target(folder),
    )
    chats = [about(make_image()), about(), about(make_image(1), make_image(2, (16, 32)))]
    for messages, result in zip(chats, llm.chat(chats, greedy(10, logprobs=3, **TEXT_ONLY)), strict=True):
        tokens = result.prompt_token_ids + result.outputs[0].token_ids[:-1]
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([tokens]), **model_inputs(llm, messages, tokens)).logits[0, -10:]
        for row, entry in zip(logits.log_softmax(1), result.outputs[0].logprobs, strict=True):
            assert [found.logprob for found in entry.values()] == pytest.approx(row[list(entry)].tolist(), abs=1e-3)


def test_the_prompt_is_the_processors(llava, llm):
    processor = transformers.AutoProcessor.from_pretrained(llava)
    for messages in (about(make_image()), about()):
        [expected] = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
        assert llm.chat(messages, greedy(1))[0].prompt_token_ids == list(expected)


def test_a_lone_prompt_is_processed_once_and_a_waiting_one_again(llm, monkeypatch):
    calls, real = [], ImageProcessor._process
    monkeypatch.setattr(ImageProcessor, "_process", lambda *given: calls.append(1) or real(*given))
    chats = [about(make_image(seed)) for seed in (5, 6)]
    alone = [llm.chat(chat, greedy(8, cache_salt="alone"))[0] for chat in chats]
    assert len(calls) == 2 and token_ids(alone[:1]) != token_ids(alone[1:])
    assert token_ids(llm.chat(chats, greedy(8, cache_salt="together"))) == token_ids(alone) and len(calls) == 5


def test_two_images_under_one_text_share_no_page_but_one_image_does(llava, llm, monkeypatch):
    tower, passes = model_of(llm).module.model.vision_tower, []
    monkeypatch.setattr(tower, "forward", lambda *a, real=tower.forward, **k: passes.append(1) or real(*a, **k))
    params = greedy(8, cache_salt="pages")
    first, second, again = (llm.chat(about(make_image(seed)), params)[0] for seed in (5, 6, 5))
    assert first.prompt_token_ids == second.prompt_token_ids and token_ids([first]) != token_ids([second])
    assert (second.num_cached_tokens, again.num_cached_tokens) == (0, 48) and token_ids([again]) == token_ids([first])
    assert len(passes) == 2
    llm.chat(about(make_image(5)), greedy(1, cache_salt="another tenant"))
    assert len(passes) == 3


@pytest.mark.parametrize("model_type", ["llava", "qwen3_5", "qwen3_5_moe"])
def test_images_reach_mtp_layers(tmp_path, monkeypatch, model_type):
    folder = make_vision_model(tmp_path) if model_type == "llava" else other_model(tmp_path, model_type, monkeypatch)
    model = load_target(folder)
    save_mtp(folder, mtp := random_mtp(model, 1), layout="qwen", count_key="mtp_num_hidden_layers")
    llm, messages = LLM(folder, drafter="mtp", num_speculative_tokens=2, max_num_batched_tokens=13), about(make_image())
    with draft_logits() as rows:
        llm.chat(messages, greedy(6, **FEW))
    assert len(rows) > 3
    for (text, path), row in rows.items():
        expected = mtp_logits(model, mtp, [*text, *path], len(text), **model_inputs(llm, messages, [*text, *path]))
        # Float32 rounding grows with the logits, which reach 12 here, and each kernel set sums in its own order.
        # It gives a relative error of 1e-5 to 2e-5.
        assert row.shape == expected.shape and torch.dist(row, expected) < 1e-4 * expected.norm()


@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
def test_images_reach_eagle_heads(tmp_path, llava, monkeypatch, kind):
    head = make_head(tmp_path / "head", kind, make_model(tmp_path / "alike", vocab_size=324, num_hidden_layers=3))
    llm, seen = LLM(llava, drafter=head, speculative_token_tree=BUSH, max_num_batched_tokens=13), []

    def embed(self, batch, real=Head._embed):
        seen.append((rows := real(self, batch))[batch.tokens == IMAGE_TOKEN])
        return rows

    monkeypatch.setattr(Head, "_embed", embed)
    results = llm.chat(about(make_image()), greedy(12, **FEW))
    with torch.no_grad():
        pixels = model_inputs(llm, about(make_image()), [])["pixel_values"]
        [expected] = load_target(llava).model.get_image_features(pixels).pooler_output
    torch.testing.assert_close(torch.cat(seen), expected, atol=1e-4, rtol=0)
    assert total(results, "num_accepted_tokens") > 0


def test_an_image_that_attends_bidirectional_needs_one_pass_and_survives_a_prefix_hit(tmp_path, monkeypatch):
    folder, params = other_model(tmp_path, "gemma3", monkeypatch), greedy(8, **TEXT_ONLY)
    with pytest.raises(ValueError, match=r"an image's 25 tokens must run in one pass.*max_num_batched_tokens"):
        LLM(folder, drafter="none", max_num_batched_tokens=24).chat(about(make_image()), params)
    llm = LLM(folder, drafter="ngram", num_speculative_tokens=4, max_num_batched_tokens=25)
    messages = [{"role": "user", "content": [{"type": "image", "image": make_image(seed)} for seed in (0, 1)]}]
    [_, cold] = llm.chat([about(text="Hi"), messages], params)
    pool = scheduler_of(llm).pool
    monkeypatch.setattr(pool, "find", lambda hashes, real=pool.find: real(hashes[:1]))  # as if the rest were evicted
    [warm] = llm.chat(messages, params)
    assert warm.num_cached_tokens == 16 and warm.prompt_token_ids[15:17] == [IMAGE_TOKEN] * 2
    assert token_ids([warm]) == token_ids([cold])


def test_images_that_would_be_computed_wrongly_are_refused_and_text_works(llm, monkeypatch):
    inner = model_of(llm).module.model

    def forward(real=inner.forward, **inputs):
        pixels = inputs.get("pixel_values")
        return real(**inputs, **({} if pixels is None else {"brightness": pixels.mean()}))

    monkeypatch.setattr(inner, "forward", forward)
    with pytest.raises(ValueError, match="images are not supported for this model, which hands its decoder brightness"):
        llm.chat(about(make_image()), greedy(4))
    assert len(llm.chat(about(), greedy(4))[0].outputs[0].token_ids) == 4


def test_every_way_of_giving_an_image(llm, tmp_path):
    image = make_image()
    (path := tmp_path / "a picture.png").write_bytes(png(image))
    url = "data:image/png;base64," + base64.b64encode(png(image)).decode()
    parts = [
        {"type": "image", "image": image},
        {"type": "image", "image": png(image)},
        {"type": "image", "path": path},
        {"type": "image", "url": str(path)},
        {"type": "image_pil", "image_pil": image},
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "image_url", "image_url": {"url": path.as_uri()}},
        {"type": "input_image", "image_url": url},
    ]
    results = llm.chat([[{"role": "user", "content": [part, "Hi"]}] for part in parts], greedy(6))
    text = "<|im_start|>user\n<start><image><end>Hi<|im_end|>\n<|im_start|>assistant\n"
    results += llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, greedy(6))
    assert token_ids(results) == token_ids(results[:1]) * 9


def test_orientation_transparency_and_depth_are_as_a_viewer_shows_them():
    exif = Image.Exif()
    exif[0x0112] = 6
    make_image().save(turned := io.BytesIO(), "JPEG", exif=exif)
    assert open_image(turned.getvalue(), "it").size == (24, 40)
    assert open_image(Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "it").getpixel((0, 0)) == (255, 255, 255)
    assert open_image(png(Image.new("I;16", (2, 2), 0x8000)), "it").getpixel((0, 0)) == (128, 128, 128)
    Image.new("I;16B", (2, 2), 0x8080).save(big_endian := io.BytesIO(), "TIFF")
    assert open_image(big_endian.getvalue(), "it").getpixel((0, 0)) == (128, 128, 128)


def test_broken_metadata_does_not_hide_the_pixels():
    Image.new("RGB", (2, 2), "red").save(file := io.BytesIO(), "PNG", exif=b"Exif\0\0not a tag table")
    assert open_image(file.getvalue(), "it").getpixel((0, 0)) == (255, 0, 0)


def test_url_safe_base64_loses_no_character():
    Image.new("RGB", (1, 1), "yellow").save(file := io.BytesIO(), "BMP")
    text = base64.urlsafe_b64encode(file.getvalue()).decode()
    assert "_" in text and "-" not in text
    assert open_image(f"data:image/bmp;base64,{text}", "it").getpixel((0, 0)) == (255, 255, 0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"not a picture", "not an image in a known format"),
        (png(make_image())[:200], "damaged or cut off"),
        (png(Image.new("1", (9000, 9000))), "9,000 by 9,000 pixels, and the limit is 1 to 64,000,000"),
        (png(Image.new("1", (14000, 14000))), "far too many pixels"),
        ("missing.png", r"'missing.png'\) cannot be read"),
        ("https://example.invalid/a.png", "is a URL, and nothing is downloaded"),
        ("data:image/png,abc", "not a valid data URL"),
        ("data:image/png;base64,ab*cd", "not a valid data URL"),
        (Image.new("F", (2, 2), 0.5), "whose scale is not known"),
        (Image.new("I", (2, 2), 0x8000), "whose scale is not known"),
        (None, "holds no image"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_place(llm, source, message):
    with pytest.raises(ValueError, match=rf"^messages\[0\]\.content\[0\] .*{message}"):
        llm.chat(about(source), greedy(4))


def test_too_many_images_and_a_model_that_takes_none(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(images_module, "MAX_IMAGES", 1)
    with pytest.raises(ValueError, match="2 images, and the limit is 1"):
        llm.chat(about(make_image(), make_image()), greedy(4))
    blind = LLM(make_model(tmp_path), drafter="none")
    with pytest.raises(ValueError, match="only text is supported"):
        blind.chat(about(make_image()), greedy(4))
    with pytest.raises(ValueError, match="takes only text"):
        answer(blind, {"prompt": "Hi", "multi_modal_data": {"image": make_image()}}, greedy(4))


def test_the_command_line_takes_an_image_and_a_file_of_them(llava, llm, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(make_image()))
    [expected] = token_ids(llm.chat(about(make_image(), text="Hi"), greedy(6)))
    flags = ("--max-tokens", "6", "--ignore-eos", "--drafter", "ngram")
    assert json.loads(outrider("generate", llava, "Hi", "--image", path, "--json", *flags).out)["token_ids"] == expected
    assert "--image b.png cannot be read" in refusal("generate", llava, "Hi", "--image", "b.png")
    assert "takes only text" in refusal("generate", make_model(tmp_path / "blind"), "Hi", "--image", path)

    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": about(str(path), text="Hi")}))
    batch = ("generate", llava, "--prompts", rows, "--output", tmp_path / "out.jsonl", *flags)
    assert outrider(*batch).status == 0 and json.loads((tmp_path / "out.jsonl").read_text())["token_ids"] == expected
    path.write_bytes(png(make_image(1)))
    assert "differs in the prompts" in refusal(*batch)
