"""The mixtures that other trainers are given: Megatron's blends, and OLMo's mix files."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from tokenstream.catalog.source import Source, Url
from tokenstream.errors import DataError, NotFoundError, printable
from tokenstream.formats.text import read_text, split_lines
from tokenstream.runtime.threads import prefetch_map
from tokenstream.storage import Storage, urls

Weighted = list[tuple[Source, float]]

_PLACEHOLDER = "{TOKENIZER}"
_THREADS = 32
# Only at a word's start, and outside quotes. shlex would also see one in "data/c#/code".
_COMMENT = re.compile(r"""('[^']*'|"[^"]*"|\\.)|(?<!\S)#.*""")


def megatron_blend(
    blend: str | Iterable[Url | float] | None, file: Url | None, options: dict[str, Any]
) -> Weighted:
    if (blend is None) == (file is None):
        raise ValueError("Give a blend, or a file= that holds one, and not both")
    if file is not None:
        url = urls.normalize(file)
        try:
            return _pairs(_words("\n".join(_lines(url, options))), options)
        except ValueError as error:
            raise DataError(f"{urls.redact(url)}: {error}") from None
    return _pairs(_words(blend) if isinstance(blend, str) else list(blend or ()), options)


def _words(text: str) -> list[Any]:
    """As a shell would give them to --data-path, where a backslash continues a line."""
    lines = (_COMMENT.sub(lambda found: found[1] or "", line) for line in text.splitlines())
    return shlex.split(" ".join(line.rstrip().removesuffix("\\") for line in lines))


def _pairs(words: list[Any], options: dict[str, Any]) -> Weighted:
    weights = [_number(word) for word in words]
    if not words:
        raise ValueError("The blend is empty. Write it as: weight prefix weight prefix ...")
    if all(weight is None for weight in weights):  # Megatron then weighs them by their sizes.
        return [(Source(words, **options), 1)]
    pairs = []
    for place in range(0, len(words), 2):
        weight, prefix = weights[place], words[place + 1 : place + 2]
        if weight is None or not prefix or weights[place + 1] is not None:
            shown = printable(urls.redact(str(words[place])))[:200]
            raise ValueError(
                f"Item {place + 1} of the blend, {shown}, "
                "does not begin a pair of a weight and a prefix. Give each prefix a weight before "
                "it, or give none a weight."
            )
        pairs.append((Source(prefix[0], **options), weight))
    return pairs


def _number(word: Any) -> float | None:
    try:
        # "0,3" is a mistyped weight, which must not pass for a prefix.
        number = float(word.replace(",", "") if isinstance(word, str) else word)
    except (TypeError, ValueError):
        return None
    if isinstance(word, str) and "," in word:
        raise ValueError(f"The weight {word!r} has a comma. Write decimals with a point.")
    return number if math.isfinite(number) else None


def olmo_mix(file: Url, base: Url, tokenizer: str | None, options: dict[str, Any]) -> Weighted:
    """A source for each label. A path that is listed twice counts twice."""
    url, folder = urls.normalize(file), urls.normalize(base)
    label = urls.redact(url)
    listed: list[tuple[int, str, str]] = []
    for number, line in enumerate(map(str.strip, _lines(url, options)), 1):
        if not line.strip(",") or line.startswith("#"):
            continue
        name, _, path = (part.strip().strip('"') for part in line.partition(","))
        if not name or not path or "," in path:
            raise DataError(f"{label}, line {number}: write it as label,path. It is {line[:80]!r}.")
        if _PLACEHOLDER in path and tokenizer is None:
            raise ValueError(f"{label}, line {number}, has {_PLACEHOLDER}. Give tokenizer= for it.")
        path = path.replace(_PLACEHOLDER, tokenizer or "")
        is_whole = urls.protocol(path) or path.startswith("/")
        listed.append((number, name, urls.normalize(path) if is_whole else urls.join(folder, path)))
    if not listed:
        raise DataError(f"{label} lists no file. Write a line of label,path for each.")
    storage = Storage(options.get("storage_options"))
    files = prefetch_map(storage.stat, [path for *_, path in listed], threads=_THREADS)
    paths: dict[str, list[str]] = {}
    sizes: Counter[str] = Counter()
    for (number, name, path), found in zip(listed, files, strict=True):
        if found is None:
            raise NotFoundError(
                f"{label}, line {number}: {urls.redact(path)} does not exist. Check the line, "
                "base and tokenizer."
            )
        paths.setdefault(name, []).append(path)
        sizes[name] += found.size
    return [(Source(own, name=name, **options), sizes[name]) for name, own in paths.items()]


def _lines(url: str, options: dict[str, Any]) -> Iterator[str]:
    label = urls.redact(url)
    with closing(Storage(options.get("storage_options")).stream(url)) as chunks:
        for line in split_lines(read_text(chunks, label), label):
            yield line.lstrip("\ufeff")  # Files that were joined have a mark inside.
