"""Hide passwords, tokens and keys in whatever is stored, logged or shown.

A value is a secret by its name, as in `api_key`; by its form, as a URL's password or a token with
its issuer's prefix is; or because an environment variable with a secret's name holds it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

HIDDEN = "***"

# These match a name's last words, which `_words` has joined by underscores.
_PASSWORD = re.compile(r"(password|passwd|passphrase|secret|credential)s?$|(^|_)(pwd|pw)$")
_CREDENTIAL = re.compile(
    r"(api|access|private|secret|auth|license|account|encryption|signing|ssh|aws|s3|wandb|openai)"
    r"_?(key|token)s?(_id)?$|(^|db_|database_|smtp_|user_|proxy_)pass$"
    r"|(^|_)(auth|authorization|bearer|cookie|webhook|webhook_url)$"
)
# The words that machine learning puts before "token" and "key".
_HARMLESS = re.compile(
    r"(^|_)(pad|padding|[bes]o[st]|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop|special"
    r"|image|audio|video|prompt|placeholder|delimiter|first|last|next|per|sort|cache|metric|monitor"
    r"|group|label|target|input|output|text|primary|foreign|partition)_(token|key)$"
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|.{0,3}", re.DOTALL)
# Short words, as in "pixel_values", "val/top5" or "cellType".
_FIELD_NAME = re.compile(r"-?(([A-Z]?[a-z]{1,12}+(?![a-z])|[A-Z]{1,5}+){0,3}\d{0,2}([_./ ]|$))*+")

# In each, the group is what stays in front of the secret.
_FORMS = [
    re.compile(form, re.DOTALL)
    for form in (
        r"(\w:/{1,2}[^\s:/@]*:)(?!\d+/)[^\s@]+(?:@[^\s@/]*)*(?=@)",  # ftp://user:password@host
        r"(https?://)(?:[\w-]{20,}|(?=[\w-]*\d)[\w-]{12,})(?=@)",  # A token in the user's place.
        r"([?&](?i:sig|signature|x-(?:amz|goog)-signature)=)[^\s&'\"]+",
        r"\b()(?:hf_|gh[pousr]_)[A-Za-z0-9]{20,}",
        r"\b()(?:github_pat_|glpat-|xox[abp]-|sk-|AKIA|AIza)(?=[\w-]*[A-Z])[\w-]{16,}",
        r"\b(Bearer )[\w.~+/=-]{8,}",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY-----).*",
    )
]
# As in a URL's query, a database's connection string or a command line.
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=([^\s&;,'\"?]+)")
_ENTRY = re.compile(r"""((["'])([\w.-]{1,80})\2\s*:\s*(["']))((?:\\.|(?!\4).)*+)""")  # As in JSON.
_OPTION = re.compile(r"(?<!\S)(--[\w-]+) +([^\s-]\S*)")  # As in "--api-key abc".
# An option with one dash, and any value in the same argument: "-k", "-lr", "-k=abc" or "-pabc".
_SHORT_OPTION = re.compile(r"(-[A-Za-z][\w-]*=|-(?!p)[A-Za-z][a-z_-]*$|-[A-Za-z])(.*)", re.DOTALL)
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_SHORTEST_IN_ENVIRONMENT = 6  # A shorter one would turn up in ordinary values.


def redacted(value: Any) -> Any:
    """A copy of plain JSON data, such as a config, with "***" in the place of each secret."""
    from_environment = [
        rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
        for name, text in os.environ.items()
        if len(text) >= _SHORTEST_IN_ENVIRONMENT and name != "PWD" and _is_secret(name, text)
    ]

    def walk(value: Any, name: str, is_hidden: bool) -> Any:
        if isinstance(value, Mapping):
            is_hidden |= name.lower().endswith("s") and _is_secret(name, "")  # As in "api_keys".
            return {key: walk(each, f"{name}.{key}", is_hidden) for key, each in value.items()}
        if isinstance(value, list | tuple):
            # In a command's arguments, an option names the value that follows it.
            names = [
                each if str(each).startswith("--") and "=" not in each else name
                for each in ["", *value]
            ]
            return [walk(each, own, is_hidden) for each, own in zip(value, names, strict=False)]
        if type(value) is int and _PASSWORD.search(_words(name)):
            return HIDDEN
        if not isinstance(value, str) or not value:
            return value
        is_option = name.startswith("--") and value.startswith("--")  # The one before was a flag.
        if is_hidden or (_is_secret(name, value) and not is_option):
            return HIDDEN
        for pattern in from_environment:
            value = re.sub(pattern, HIDDEN, value)
        return redacted_text(value)

    return walk(value, "", False)


def without_short_options_values(arguments: Sequence[str]) -> list[str]:
    """Hide each that is no number and no file, since a letter does not say if it is a secret."""

    def shown(option: str, value: str) -> str:
        may_be_password = option.rstrip("=") == "-p" or _is_secret(option, value)
        is_number = _NUMBER.fullmatch(value) and not (may_be_password and value.isdigit())
        return value if not value or is_number or os.path.exists(value) else HIDDEN

    result, awaiting = [], None
    for argument in arguments:
        if found := _SHORT_OPTION.fullmatch(argument):
            result.append(found[1] + shown(found[1], found[2]))
        elif awaiting and not argument.startswith("--"):
            result.append(shown(awaiting, argument))
        else:
            result.append(argument)
        # "-pw" may be an option's whole name, and then its value follows.
        awaiting = argument if found and re.fullmatch(r"[A-Za-z_-]+", argument) else None
    return result


def redacted_text(text: str) -> str:
    """The text with "***" in the place of each secret that shows itself by its form."""
    for form in _FORMS:
        text = form.sub(rf"\1{HIDDEN}", text)
    text = _ENTRY.sub(lambda m: m[1] + HIDDEN if _is_secret(m[3], m[5]) else m[0], text)
    text = _OPTION.sub(lambda m: f"{m[1]} {HIDDEN}" if _is_secret(m[1], m[2]) else m[0], text)
    return _ASSIGNMENT.sub(lambda m: f"{m[1]}={HIDDEN}" if _is_secret(m[1], m[2]) else m[0], text)


def escaped(text: str) -> str:
    """The text with control characters spelt out, so that none drives a terminal or ends a line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def unless_secret(error: Exception) -> Exception | None:
    """A cause for `raise ... from`, or None if a traceback would show a secret in its message."""
    return error if redacted_text(str(error)) == str(error) else None


def _words(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]?[a-z\d]+|[A-Z\d]+(?![a-z])", name)).lower()


def _is_secret(name: str, value: str) -> bool:
    words = _words(name)
    if _PASSWORD.search(words) or _CREDENTIAL.search(words):
        return True
    if _HARMLESS.search(words):
        return False
    if words.endswith("token"):
        return not _SPECIAL_TOKEN.fullmatch(value)
    return words.rpartition("_")[2] == "key" and not _FIELD_NAME.fullmatch(value)
