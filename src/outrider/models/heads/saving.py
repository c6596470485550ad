"""Writing tensors to a file that is either whole or absent."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from outrider.files import atomic_path


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with atomic_path(path) as temporary:
            temporary.touch()
            mode = temporary.stat().st_mode  # safetensors makes its files private, whatever the umask
            save_file(plain, temporary, metadata)
            temporary.chmod(mode)
    except (SafetensorError, OSError) as error:
        raise OSError(f"{path} could not be written ({error}); free some space and run the command again") from None
