import errno
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import psutil
import pytest
import torch
from huggingface_hub import constants, errors
from safetensors.torch import load_file, save_file
from support.tiny import make_model

from outrider.errors import CheckpointError
from outrider.models.checkpoint import Checkpoint
from outrider.models.sharding import ShardingError, ShardSpec
from outrider.models.spec import DecoderSpec

NAME = "owner/model"
COMMIT = "c" * 40
SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


class FakeHub:
    """Serves a folder in place of the Hub, into a real cache layout."""

    def __init__(self, source, cache):
        self.source = source
        self.repository = cache / "models--owner--model"
        self.snapshot = self.repository / "snapshots" / COMMIT
        self.files = [path.name for path in source.iterdir()]
        self.files += ["onnx/config.json", "original/model.safetensors", "consolidated.safetensors"]
        self.files += ["pytorch_model.bin"]
        self.downloaded = []
        self.num_calls = 0
        self.error = None
        self.lost = set()

    def model_info(self, name, *, revision, timeout):
        self._call()
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in self.files])

    def snapshot_download(self, name, *, revision, allow_patterns):
        self._call()
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (self.repository / "refs").mkdir(exist_ok=True)
        (self.repository / "refs" / "main").write_text(COMMIT)
        for file in allow_patterns:
            if file not in self.lost and not (self.snapshot / file).exists():
                shutil.copy(self.source / file, self.snapshot)
                self.downloaded.append(file)
        return str(self.snapshot)

    def _call(self):
        self.num_calls += 1
        if self.error:
            raise self.error


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    fake = FakeHub(make_model(tmp_path / "source", shards=2), tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.snapshot_download)
    return fake


@pytest.fixture
def folder(hub):
    return hub.source


def fetch(name):
    checkpoint = Checkpoint.open(str(name))
    checkpoint.fetch_weights()
    return checkpoint


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_load_exactly_from_several_threads(tmp_path, dtype):
    folder = make_model(tmp_path / "model", "qwen2", shards=3, dtype=dtype, vocab_size=2100)
    expected = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    checkpoint = fetch(folder)
    checkpoint.require(DecoderSpec.from_config(checkpoint.config).tensor_shapes())
    with ThreadPoolExecutor(4) as pool:
        loaded = dict(zip(checkpoint.tensors, pool.map(checkpoint.load, checkpoint.tensors), strict=True))
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_a_tensor_is_resident_only_while_used_and_never_writes_back(folder):
    size = 64 << 20
    save_file({"big": torch.ones(size, dtype=torch.uint8)}, folder / "model.safetensors")
    checkpoint, memory = fetch(folder), psutil.Process().memory_info
    before = memory().rss
    tensor = checkpoint.load("big")
    assert memory().rss - before < size / 4
    assert tensor.numpy().min() == 1
    touched = memory().rss
    tensor[0] = 7
    del tensor
    assert touched - memory().rss > size * 3 / 4
    assert checkpoint.load("big")[0] == 1


def test_a_file_larger_than_memory_loads_tensor_by_tensor(folder):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    entries = {"big": ([size], [0, size]), "small": ([3], [size, size + 3])}
    header = json.dumps({name: {"dtype": "U8", "shape": s, "data_offsets": at} for name, (s, at) in entries.items()})
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.seek(size, 1)  # a hole, which takes no disk space
        file.write(bytes([1, 2, 3]))
    try:
        assert fetch(folder).load("small").tolist() == [1, 2, 3]
    finally:
        (folder / "model.safetensors").unlink()


def test_typed_errors_name_their_option_and_survive_pickling(folder):
    with pytest.raises(CheckpointError) as missing:
        Checkpoint.open(str(folder / "typo"))
    with pytest.raises(ShardingError) as indivisible:
        ShardSpec(num_stages=3).check_layers(2)
    assert (missing.value.field, indivisible.value.field) == ("model", "pipeline_parallel_size")
    assert str(indivisible.value) == f"{indivisible.value.cause}; lower it"
    for error in (missing.value, indivisible.value):
        copied = pickle.loads(pickle.dumps(error))
        assert (str(copied), vars(copied)) == (str(error), vars(error))


def test_pytorch_files_load_but_only_as_tensors(tmp_path):
    folder = make_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="has no weights"):
        fetch(folder)
    file, weight = folder / "pytorch_model.bin", torch.arange(6.0).view(2, 3).T
    torch.save({"weight": weight}, file)
    loaded = fetch(folder).load("weight")
    assert loaded.is_contiguous() and torch.equal(loaded, weight)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut off"):
        fetch(folder)
    torch.save({"weight": weight, "origin": Path("somewhere")}, file)
    with pytest.raises(ValueError, match="objects other than named tensors"):
        fetch(folder)


def test_stop_tokens_come_from_both_configs(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 5, 7]}')
    assert Checkpoint.open(str(folder)).stop_token_ids == (7, 5, 2)
    (folder / "generation_config.json").unlink()
    assert Checkpoint.open(str(folder)).stop_token_ids == (2,)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, lambda data: data[:-1], "is cut off or damaged: it has"),
        (SHARD, lambda data: data[:50], "is cut off or damaged: it has 50 bytes"),
        (SHARD, lambda data: b"", "is cut off or damaged: it has 0 bytes"),
        (SHARD, lambda data: data + b"0", "or damaged.*download it again"),
        (SHARD, lambda data: data.replace(b"F32", b"F16", 1), "or damaged.*header"),
        (SHARD, lambda data: data[:8] + b"?" + data[9:], "or damaged.*header"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (SHARD, None, "is missing"),
        (INDEX, lambda data: b"{}", "no weight_map"),
        (INDEX, lambda data: data.replace(b'"model-', b'"../model-'), "not a file in the model's folder"),
        ("config.json", lambda data: data[:-5], "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("generation_config.json", lambda data: b'{"eos_token_id": "</s>"}', "must be an integer"),
    ],
)
def test_a_damaged_file_is_named(folder, file, damage, message):
    path = folder / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ValueError, match=f"{file}.*{message}"):
        fetch(folder)


def test_shards_need_no_index_but_may_not_overlap(folder):
    expected = fetch(folder).tensors
    (folder / INDEX).unlink()
    assert fetch(folder).tensors == expected
    shutil.copy(folder / "model-00001-of-00002.safetensors", folder / SHARD)
    with pytest.raises(ValueError, match="is in both"):
        fetch(folder)


def test_require_names_the_tensor(folder):
    save_file({"a.weight": torch.ones(2, 3), "a.steps": torch.ones(1, dtype=torch.int8)}, folder / "model.safetensors")
    checkpoint = fetch(folder)
    checkpoint.require({"a.weight": (2, 3)}, ignore=[r"\.steps$"])
    for expected, message in [
        ({"b.weight": (1,)}, "lacks the tensor b.weight"),
        ({"a.weight": (3, 2)}, r"a.weight.*has shape \(2, 3\)"),
        ({"a.steps": (1,)}, "a.steps.*int8"),
        ({"a.weight": (2, 3)}, "holds the tensor a.steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            checkpoint.require(expected)


def test_wrong_paths_fail_without_the_hub(hub, folder):
    for name, message in [
        (folder / "typo", "neither a folder nor a Hub id"),
        ("./typo", "neither a folder nor a Hub id"),
        (folder / SHARD, "is not a GGUF file"),
        ("model.Q8_0.gguf", "does not exist"),
        (folder.parent, "no config.json"),
    ]:
        with pytest.raises(ValueError, match=message):
            Checkpoint.open(str(name))
    with pytest.raises(ValueError, match="revision applies to Hub ids"):
        Checkpoint.open(str(folder), revision="main")
    assert hub.num_calls == 0


def test_downloads_come_in_two_stages_and_only_once(hub):
    checkpoint = Checkpoint.open(NAME)
    assert sorted(hub.downloaded) == sorted(path.name for path in hub.source.glob("*.json"))
    checkpoint.fetch_weights()
    assert sorted(hub.downloaded) == sorted(path.name for path in hub.source.iterdir())
    hub.num_calls = 0
    assert fetch(NAME).tensors == checkpoint.tensors
    assert hub.num_calls == 0


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("file", ["tokenizer.json", "generation_config.json", INDEX, SHARD])
def test_an_interrupted_download_is_completed(hub, monkeypatch, file, listed):
    if listed:
        tree = [SimpleNamespace(path=path) for path in hub.files]
        monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", Mock(return_value=tree), raising=False)
    hub.lost = {file}
    with pytest.raises(ValueError, match=f"{file}.*could not be downloaded"):
        fetch(NAME)
    hub.lost = set()
    fetch(NAME)
    assert hub.downloaded.count(file) == 1


def test_a_cache_without_a_listing_works_offline_only_if_it_can_run(hub):
    expected = fetch(NAME).tensors
    (hub.snapshot / "tokenizer_config.json").write_text(json.dumps({}))
    hub.error = ConnectionError("no route")
    assert fetch(NAME).tensors == expected
    (hub.snapshot / SHARD).unlink()
    with pytest.raises(ValueError, match="no route"):
        fetch(NAME)


@pytest.mark.parametrize("file", ["generation_config.json", INDEX])
def test_a_listed_cache_works_offline_without_an_optional_file(hub, monkeypatch, caplog, file):
    expected, tree = fetch(NAME).tensors, [SimpleNamespace(path=path) for path in hub.files]
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", Mock(return_value=tree), raising=False)
    hub.error = ConnectionError("no route")
    (hub.snapshot / file).unlink()
    assert fetch(NAME).tensors == expected
    assert f"runs without {file}" in caplog.text
    (hub.snapshot / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match="no route"):
        fetch(NAME)


def test_a_repository_of_several_gguf_files_lists_them_before_any_download(hub):
    hub.files = ["README.md", "config.json", "model.Q8_0.gguf", "model.Q4_K_M.gguf"]
    with pytest.raises(ValueError, match="one of Q4_K_M, Q8_0, as in owner/model:Q4_K_M"):
        Checkpoint.open(NAME)
    assert not hub.downloaded


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError("403", response=Mock(headers={})), "is gated; ask for access"),
        (errors.RepositoryNotFoundError("404", response=Mock(headers={})), "check the spelling"),
        (errors.RevisionNotFoundError("404", response=Mock(headers={})), "no revision 'v2'"),
        (TimeoutError(), "TimeoutError.*connection"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left.*HF_HOME"),
    ],
)
def test_hub_errors_name_the_cause_and_remedy(hub, error, message):
    hub.error = error
    with pytest.raises(ValueError, match=f"{NAME}.*{message}"):
        Checkpoint.open(NAME, revision="v2")
