"""From what the caller gives as a tokenizer to something that encodes."""

import array
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardflow.catalog.tokens.format import TokenizerName
from shardflow.errors import NotFound, ShardflowError
from shardflow.fields import base
from shardflow.limits import check_int
from shardflow.storage import urls
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.tokens import identity

log = logging.getLogger("shardflow")

Eos = int | str | bool | None

_FILE = "tokenizer.json"
_PROBE = "The Quick fox isn't na\u00efve:  1234567 + x_y(0.5)\n\tcafe\u0301 \u732b\u732b \ufb01n"
_NAMING_EOS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")


def _library() -> Any:
    return base.extra("tokenizers", "tokens", "a Hugging Face tokenizer")


class Encoder:
    """A Hugging Face tokenizer that neither cuts nor pads. Workers are sent a copy."""

    def __init__(self, tokenizer: Any, name: str, own_eos: int | str | None) -> None:
        self.tokenizer = tokenizer
        self._is_compiled = not hasattr(tokenizer, "no_padding")  # from version 1 of the library on
        if not self._is_compiled:
            tokenizer.no_truncation()
            tokenizer.no_padding()
        self.name = TokenizerName(name, identity.of_vocabulary(tokenizer))
        self._own_eos = own_eos

    def eos_id(self, eos: Eos) -> int | None:
        if eos is None and self._own_eos is None:
            log.warning(
                "%s names no token for a document's end, so none is added; --eos (eos=) gives one", self.name.name
            )
        eos = self._own_eos if eos is None else eos
        if eos is None or eos is False:
            return None
        number = self.tokenizer.token_to_id(eos) if isinstance(eos, str) else check_int(eos, "eos", 0)
        if number is None or number >= 2**32 or self.tokenizer.id_to_token(number) is None:
            raise ValueError(f"eos={eos!r} is not a token of {self.name.name}")
        return number

    def ends_with(self, eos: int | None) -> bool:
        """Whether the tokenizer appends that token by itself, as T5's does."""
        plain, whole = (np.frombuffer(self.encode(["a"], special)[0], np.uint32).tolist() for special in (False, True))
        return whole[-1:] == [eos] and whole[-len(plain) :] != plain

    def encode(self, texts: list[str], special: bool = True) -> list[bytes]:
        """Each text's ids, as uint32."""
        if self._is_compiled:
            found = self.tokenizer.encode_batch(texts, add_special_tokens=special, padding=None, truncation=None)
            return [np.from_dlpack(each.ids_dlpack).astype(np.uint32).tobytes() for each in found]
        found = self.tokenizer.encode_batch_fast(texts, add_special_tokens=special)
        return [array.array("I", each.ids).tobytes() for each in found]

    def keep_to_one_thread(self) -> None:
        """For the whole process."""
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if self._is_compiled:
            _library().set_max_threads(1)

    def describe(self, fingerprint: Fingerprint) -> None:
        """By what it does, since its stored form changes with the library's version."""
        fingerprint.add((self.name.identity, self.encode([_PROBE])))


def _parsed(definition: str) -> Any:
    tokenizer = _library().Tokenizer.from_str(definition)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def load(tokenizer: Any) -> Encoder | None:
    """None for a function."""
    if isinstance(tokenizer, (str, os.PathLike)):
        path = urls.normalize(tokenizer)
        if urls.scheme(path) != "file":
            raise ShardflowError(f"{urls.redact(path)}: a tokenizer is a name, or a file on a local disk")
        is_path = not isinstance(tokenizer, str) or tokenizer.endswith(".json") or os.path.exists(path)
        return _from_disk(path) if is_path else _from_hub(str(tokenizer))
    inner = getattr(tokenizer, "backend_tokenizer", None) or getattr(tokenizer, "_tokenizer", tokenizer)
    if type(inner).__module__.partition(".")[0] == "tokenizers":
        name = os.path.basename(getattr(tokenizer, "name_or_path", "")) or type(tokenizer).__name__
        copy = _parsed(inner.to_str()) if hasattr(inner, "to_str") else inner  # a compiled one cannot be changed
        return Encoder(copy, name, getattr(tokenizer, "eos_token_id", None))
    if not callable(tokenizer):
        raise TypeError(f"tokenizer is a name, a {_FILE}, or a function from a sample to ids, not {tokenizer!r}")
    return None


def _from_file(path: str) -> Any:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return _parsed(file.read())
    except FileNotFoundError:
        raise NotFound(f"{path}: no such file") from None
    except ShardflowError:
        raise
    except Exception as error:  # the library raises plain Exceptions
        raise ShardflowError(f"{path}: this is not a {_FILE} ({error})") from None


def _from_disk(path: str) -> Encoder:
    file = os.path.join(path, _FILE) if os.path.isdir(path) else path
    folder, name = os.path.split(file)
    is_whole_model = name == _FILE
    beside = (os.path.join(folder, each) for each in _NAMING_EOS if is_whole_model)
    name = f"{os.path.basename(folder)}/{name}" if is_whole_model else name
    return Encoder(_from_file(file), name, _own_eos(filter(os.path.isfile, beside)))


def _from_hub(name: str) -> Encoder:
    _library()
    hub = base.extra("huggingface_hub", "tokens", "a tokenizer's name")

    def download(file: str) -> str | None:
        try:
            return hub.hf_hub_download(name, file)
        except hub.errors.EntryNotFoundError as error:
            if file == _FILE:
                raise _unavailable(name, error) from None
            return None
        except Exception as error:  # of whichever HTTP client the hub has
            raise _unavailable(name, error) from None

    return Encoder(_from_file(str(download(_FILE))), name, _own_eos(filter(None, map(download, _NAMING_EOS))))


def _unavailable(name: str, error: Exception) -> ShardflowError:
    cause = urls.scrub(str(error).strip().partition("\n")[0])
    return ShardflowError(f"{name}: this is no local file, and the Hugging Face Hub gave no {_FILE} for it ({cause})")


def _own_eos(paths: Iterator[str]) -> int | str | None:
    for path in paths:
        try:
            with open(path, encoding="utf-8-sig") as file:
                settings = json.load(file)
            eos = settings.get("eos_token") or settings.get("eos_token_id")
        except (ValueError, AttributeError) as error:
            raise ShardflowError(f"{path}: cannot be read, to find the token for a document's end ({error})") from None
        if isinstance(eos, dict):
            eos = eos.get("content")
        elif isinstance(eos, list):
            eos = eos[0]
        if eos is not None:
            return eos
    return None
