import gc
import os
import signal
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
from support.environment import ROOT, unavailable

SHARED = ROOT.parent / "shared"

pytest.register_assert_rewrite(
    "support.block_checks",
    "support.kernel_checks",
    "support.layer_checks",
    "support.scripted",
    "support.sharded",
    "support.commands",
)

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported, which Transformers may do


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OUTRIDER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu():
    """A machine's GPU is only for the tests that ask for it."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available() and not os.environ.get("OUTRIDER_OPS"):
            patch.setenv("OUTRIDER_OPS", "cpu")
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Imports and earlier modules leave so many objects that a full garbage collection would take over a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def no_prior(monkeypatch, request):
    """The shipped prior is of no use to a random model, and takes seconds to index."""
    if "own_prior" not in request.fixturenames:
        (absent := Future()).set_result(None)
        monkeypatch.setattr("outrider.drafters.loader.start_indexing", lambda encoder: absent)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        unavailable("needs the fixtures in ../shared, which are not part of the repository")
    return SHARED


@pytest.fixture(scope="session")
def smol_folder():
    """SmolLM2's tokenizer and config, from the Hub."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt"]))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "smol_folder" in item.fixturenames:
            item.add_marker(pytest.mark.network)
