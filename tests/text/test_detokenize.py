import random
from functools import reduce
from unittest.mock import Mock

import pytest
from support.tiny_tokenizer import write_sentencepiece
from tokenizers import Tokenizer as Pipeline
from tokenizers import decoders

from outrider.text.stop_strings import StopStrings
from outrider.text.tokenizer import IncrementalDetokenizer, Tokenizer


def load(folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OUTRIDER_CACHE", str(tmp_path_factory.mktemp("cache")))
        return Tokenizer.load(folder)


@pytest.fixture(scope="module")
def smol(smol_folder, tmp_path_factory):
    return load(smol_folder, tmp_path_factory)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return load(write_sentencepiece(tmp_path_factory.mktemp("model")), tmp_path_factory)


@pytest.fixture(scope="module")
def opaque(smol_folder, tmp_path_factory):
    """Byte-level, behind a decoder that does not reveal its tokens' bytes."""
    folder = tmp_path_factory.mktemp("model")
    backend = Pipeline.from_file(str(smol_folder / "tokenizer.json"))
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Fuse()])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    return load(folder, tmp_path_factory)


@pytest.fixture(
    params=[
        pytest.param("smol", marks=pytest.mark.network),
        "pieces",
        pytest.param("opaque", marks=pytest.mark.network),
    ]
)
def tokenizer(request):
    return request.getfixturevalue(request.param)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def run(tokenizer, ids, prompt=(), **options):
    """The text, the stop string, and what could be shown after each token and at the end."""
    stream = IncrementalDetokenizer(tokenizer, prompt, **options)
    shown, matched = [], None
    for token in ids:
        matched = stream.push(token)
        shown.append(stream.take())
    stream.finish()
    shown.append(stream.take())
    assert "".join(shown) == stream.text
    return stream.text, matched, shown


def test_characters_are_never_split_wherever_the_prompt_ends(tokenizer):
    text = "hi ő 鬱x 🦉🦉  a"
    ids = encode(tokenizer, text)
    for cut in range(len(ids)):
        before = "".join(run(tokenizer, ids[:cut])[2][:-1])
        assert before + run(tokenizer, ids[cut:], ids[:cut])[0] == text


def test_unfinished_character_appears_only_at_the_end(tokenizer):
    text, _, shown = run(tokenizer, encode(tokenizer, "hi🦉")[:-1])
    assert (text, shown[-1]) == ("hi\ufffd", "\ufffd")


def test_first_space_follows_from_the_prompt(pieces):
    hi = encode(pieces, "hi")
    assert run(pieces, hi, [1])[0] == "hi"
    assert run(pieces, hi, [1, *hi, *[2] * 9])[0] == " hi"
    assert run(pieces, [2, *hi], [1], skip_special_tokens=False)[0] == "</s> hi"


@pytest.mark.network
@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("name", ["smol", "opaque"])
def test_random_byte_level_tokens_match_decode(request, name, skip):
    tokenizer, rng = request.getfixturevalue(name), random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(rng.choice([260, 260, tokenizer.vocab_size + 5000])) for _ in range(40)]
        assert run(tokenizer, ids, skip_special_tokens=skip)[0] == tokenizer.decode(ids, skip_special_tokens=skip)


def test_random_sentencepiece_tokens_match_decode(pieces):
    rng = random.Random(0)
    units = [[token] for token in (0, 2, 3 + 0x20, *range(259, pieces.vocab_size + 2))]
    units += [[3 + byte for byte in letter.encode()] for letter in "ő鬱🦉\n"]
    for _ in range(300):
        ids = [token for unit in rng.choices(units, k=20) for token in unit]
        assert run(pieces, ids)[0] == pieces.decode(ids)


def test_invalid_fallback_bytes_spare_their_neighbours(pieces):
    ids = [3 + byte for byte in "é".encode() + b"\xff" + "é".encode() + b"\xc3"] + encode(pieces, "hi")
    assert run(pieces, ids)[0] == "é\ufffdé\ufffd hi"


def test_work_per_token_is_bounded(tokenizer, monkeypatch):
    lengths, decode = [0], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options))
    ids = encode(tokenizer, "a hi " * 100) + encode(tokenizer, "🦉")[-1:] * 500
    run(tokenizer, ids, ids)
    assert max(lengths) <= 24


@pytest.mark.parametrize(
    ("answer", "stop", "text", "matched"),
    [
        ("go ENDING", ["END!"], "go ENDING", None),
        ("go END", ["END!"], "go END", None),
        ("go END! more", ["END!"], "go ", "END!"),
        ("counting on", ["unt"], "co", "unt"),
        ("1, 2, 3, 4", ["3", "2,"], "1, ", "2,"),
        ("aaab", ["aab"], "a", "aab"),
        ("x🦉🦉", ["🦉"], "x", "🦉"),
    ],
)
def test_stop_strings(tokenizer, answer, stop, text, matched):
    ids = encode(tokenizer, answer)
    assert run(tokenizer, ids, stop=stop)[:2] == (text, matched)
    assert run(tokenizer, ids, stop=stop, include_stop=True)[0] == text + (matched or "")


def test_earliest_match_in_one_token_wins(smol):
    [token] = encode(smol, " information")
    assert run(smol, [token], stop=["tion", "orm", "format", "for"])[:2] == (" in", "for")


def test_only_a_possible_stop_string_is_held(smol):
    ids = [token for letter in "a ENx" for token in encode(smol, letter)]
    assert run(smol, ids, stop=["END"])[2] == ["a", " ", "", "", "ENx", ""]


def test_prompt_never_matches(smol):
    assert run(smol, encode(smol, "D! ok"), encode(smol, "END! EN"), stop=["END!"])[:2] == ("D! ok", None)


def test_unchecked_matches_stay_passed_over(smol):
    a, b, c = (encode(smol, letter)[0] for letter in "abc")
    stream = IncrementalDetokenizer(smol, [], stop=["ab", "abz"])
    assert [stream.push(token, check_stop=False) for token in (a, b)] == [None, None]
    assert stream.push(c) is None
    assert stream.push(a, check_stop=False) is None
    assert stream.push(b) == "ab"
    assert stream.take() == stream.text == "abc"


def test_empty_stop_string_is_refused(smol):
    with pytest.raises(ValueError, match="empty string"):
        IncrementalDetokenizer(smol, [], stop=[""])


def test_a_text_of_its_own_loses_its_first_space(pieces):
    prompt, ids = encode(pieces, "a"), encode(pieces, "a a")
    assert run(pieces, ids, prompt)[0] == " a a"
    assert run(pieces, ids, prompt, starts_text=True)[0] == pieces.decode(ids) == "a a"


@pytest.mark.parametrize(
    ("stop", "options", "text", "matched"),
    [
        (["<s>"], {}, "ab", "<s>"),
        (["<s>"], {"include_stop": True}, "ab<s>", "<s>"),
        (["<s>"], {"skip_special_tokens": False}, "ab", "<s>"),
        (["b<s>c"], {}, "a", "b<s>c"),
        (["b<s>x", "<s>cdx"], {}, "abcd", None),
        (["s", "bc"], {}, "a", "bc"),
    ],
)
def test_a_stop_string_may_spell_a_special_token(pieces, stop, options, text, matched):
    ids = [pieces.token_of(piece) for piece in (b"a", b"b", b"<s>", b"c", b"d")]
    assert ids[2] in pieces.special_ids and run(pieces, ids, stop=stop, **options)[:2] == (text, matched)


def test_stop_strings_agree_with_a_plain_search():
    rng = random.Random(0)
    for _ in range(200):
        strings = ["".join(rng.choices("ab", k=rng.randint(1, 6))) for _ in range(4)]
        automaton, text = StopStrings(strings), ""
        state = automaton.start
        for letter in rng.choices("abc", [4, 4, 1], k=30):
            state, text = automaton.after(state, letter), text + letter
            assert state.match == max(filter(text.endswith, strings), key=len, default=None)
            assert state.num_held == max(n for s in strings for n in range(len(s)) if text.endswith(s[:n]))


def test_many_long_stop_strings_cost_one_search_a_character(monkeypatch):
    automaton = StopStrings(["a" * 2000 + "b", *(f"a{number}" for number in range(10_000))])
    searches = Mock(wraps=automaton._going_on)
    monkeypatch.setattr(automaton, "_going_on", searches)
    state = reduce(automaton.after, "a" * 3000 + "b", automaton.start)
    assert len(state.match) == 2001 and searches.call_count < 2 * 3001
