"""Telling tokenizers apart, also where a function of the user's holds one."""

import dis
import functools
import json
import types
from collections.abc import Callable, Iterator
from typing import Any

from xxhash import xxh3_64_hexdigest

from shardflow.catalog.tokens.format import TokenizerName
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.function_fingerprint import FUNCTIONS, add_function, fixed_attributes, named_by, parts_of


def of_vocabulary(tokenizer: Any) -> str:
    """The same for a Hugging Face tokenizer in any form, and in any version of its library."""
    vocabulary = sorted((number, token) for token, number in tokenizer.get_vocab().items())
    return xxh3_64_hexdigest(json.dumps(vocabulary).encode())


def _identity(value: Any) -> str | None:
    """None unless it is a tokenizer of a library that is known here."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    if libraries & {"tokenizers", "transformers"} and hasattr(value, "get_vocab"):
        return of_vocabulary(value)
    if "tokenizers" in libraries and hasattr(value, "compile"):
        return of_vocabulary(value.compile())
    if "tiktoken" in libraries and hasattr(value, "token_byte_values"):
        return xxh3_64_hexdigest(b"\0".join([b"%d" % value.n_vocab, *value.token_byte_values()]))
    if "sentencepiece" in libraries and hasattr(value, "serialized_model_proto"):
        return xxh3_64_hexdigest(value.serialized_model_proto())
    return None


def _reached_from(function: Any) -> Iterator[Any]:
    """Not the globals that it assigns: one that is loaded at the first call would make the second job another."""
    code = function.__code__ if isinstance(function, types.FunctionType) else None
    steps = dis.get_instructions(code) if code else ()
    assigned = [function.__globals__.get(step.argval) for step in steps if step.opname == "STORE_GLOBAL"]
    yield from parts_of(function)
    yield from (value for value in named_by(function) if not any(value is other for other in assigned))


def _attributes(value: Any) -> Iterator[Any]:
    """For the same reason, not those that its own methods assign."""
    for name, attribute in fixed_attributes(value):
        if not isinstance(getattr(type(value), name, None), functools.cached_property):  # noqa: TID251
            yield attribute


def held_by(function: Callable[..., Any]) -> list[str]:
    """The identities of the tokenizers that it names or is bound to, and of those in the objects that it does."""
    found = set()
    unseen = [function]
    met: dict[int, Any] = {}
    if not isinstance(function, FUNCTIONS):
        unseen += parts_of(function)
    while unseen:
        value = unseen.pop()
        if id(value) in met or isinstance(value, (type, types.ModuleType)):
            continue
        met[id(value)] = value
        if identity := _identity(value):
            found.add(identity)
        elif isinstance(value, tuple):
            unseen += value
        elif isinstance(value, (*FUNCTIONS, types.BuiltinMethodType)):
            unseen += _reached_from(value)
        elif getattr(value, "__dict__", None):
            found.update(filter(None, map(_identity, _attributes(value))))
    return sorted(found)


def of_function(function: Callable[..., Any], held: list[str]) -> TokenizerName:
    """With one tokenizer it gives that one's ids, so its sets mix with that one's. Otherwise its code must tell."""
    name = getattr(function, "__name__", None) or getattr(getattr(function, "func", None), "__name__", None)
    name = f"{name or type(function).__name__}()"
    if len(held) == 1:
        return TokenizerName(name, held[0])
    identity = Fingerprint()
    add_function(identity, function, with_values=True)
    identity.add(held)
    return TokenizerName(name, identity.hexdigest()[:16])
