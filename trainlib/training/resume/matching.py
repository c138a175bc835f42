"""Decide by identity whether a saved run is this one, may go on as this one, or is another."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from trainlib.checkpoint import migrations
from trainlib.checkpoint.finding import sessions_in
from trainlib.checkpoint.schema import CallState
from trainlib.checkpoint.session import Session
from trainlib.data.fingerprint import without_objects
from trainlib.errors import SessionError, listed, logger
from trainlib.options import Options
from trainlib.storage.layout import PARENT
from trainlib.storage.paths import AnyPath
from trainlib.training.resume.identity import (
    LIMITS,
    REPLACED,
    SEED,
    TORCH_SEED,
    Identity,
    differences,
    distance,
    left_to_session,
    replaced_layers,
)
from trainlib.utils import config as configs

_START_ANEW = "To train this one, give another session_name"


class Changes:
    """How a call of `train` differs from the one that has brought its session this far."""

    def __init__(
        self,
        session: str,
        earlier: Sequence[CallState],
        all_calls: Sequence[CallState],
        call: CallState,
        config_changes: Sequence[str],
        options: Options,
    ) -> None:
        """`call` is compared with the last of `earlier`."""
        self._session, self._own = session, call["identity"]
        self._saved = _identity_of(earlier[-1], call) if earlier else {}
        ignored = {TORCH_SEED, *LIMITS, "stop_after_epochs", *left_to_session(options)}
        ignored |= {SEED} if self._own[SEED] is None else set()
        found = differences(self._saved, self._own, ignored)
        self._phrases = [*found.values(), *(f"config.{each}" for each in config_changes)]
        self._has_other_limits = bool(differences(self._saved, {k: self._own[k] for k in LIMITS}))
        # A script that caught this call's exception went on with another, and will do so again.
        replaced = (each.get("identity", {}).get(REPLACED, ()) for each in all_calls)
        if any(call["arguments"] in each for each in replaced):
            self._phrases, self._has_other_limits = [], False

    @property
    def may_refuse(self) -> bool:
        return bool(self._phrases) or self._has_other_limits

    def check_layers(self) -> None:
        if replaced := replaced_layers(self._saved, self._own):
            raise SessionError(
                f"session {self._session!r} has the weights of another model: "
                f"{'; '.join(replaced[:3])}. {_START_ANEW}, and first call load_model if it should "
                "start from those weights"
            )

    def check_skipped(self, has_finished: bool) -> None:
        """For a call that had ended. While its script has not, it may change to get going again."""
        if has_finished and self._phrases:
            raise SessionError(
                f"session {self._session!r} has finished, and it is not this run: "
                f"{'; '.join(self._phrases)}. {_START_ANEW}"
            )

    def refuses_idle(self, is_past_limit: bool) -> bool:
        return bool(self._phrases) or (is_past_limit and self._has_other_limits)

    def check_idle(self, is_past_limit: bool, why_finished: str) -> None:
        """For a call that would train nothing, and so hand back the weights that there are."""
        phrases = self._phrases
        if is_past_limit and self._has_other_limits:
            phrases = [*phrases, "its limit is lower"]
        if phrases:
            raise SessionError(
                f"this call of train would train nothing, and leave the result of another: "
                f"{'; '.join(phrases)}. The {why_finished}. {_START_ANEW}"
            )

    def report(self) -> None:
        if self._phrases:
            logger.info("session %r goes on, though %s", self._session, "; ".join(self._phrases))


def _identity_of(saved: CallState, call: CallState) -> Identity:
    if "identity" in saved:
        return saved["identity"]
    old, new = (without_objects(each["arguments"]["train_fingerprint"]) for each in (saved, call))
    return migrations.identity_from_arguments(saved["arguments"], has_other_data=old != new)


def matching_session(
    root: AnyPath,
    identities: Mapping[str, Identity],
    config: configs.Config,
    options: Options,
    excluded: Collection[str],
) -> str | None:
    """Return the session that a call with no name resumes: the most alike, and then the newest.

    `identities` has the call's identity under each lookup key by which its session may be known.
    """
    keys = [*identities, *map(without_objects, identities)]
    ranked, alike = [], _sessions_with(root, keys, excluded)
    for name, about in alike.items():
        start, parent = options.start_from, about.get(PARENT)
        if not (parent is None if start is None else start.is_start_of(parent)):
            continue
        if configs.differences(about.get("config", {}), config):
            continue
        for key, own in identities.items():
            if all(about.get("runs") or [None]):
                apart = distance(about, own, options) if key in about["identities"] else None
            else:
                apart = _distance_of_old(root / name, about, key, own)
            if apart is not None:
                ranked.append((-apart, str(about.get("time", "")), name))
    if alike and not ranked:
        logger.info(
            "%s had this data but other settings; to go on with one, give its session_name",
            listed(alike, 3),
        )
    return max(ranked)[2] if ranked else None


def _sessions_with(
    root: AnyPath, keys: Collection[str], excluded: Collection[str]
) -> dict[str, dict[str, Any]]:
    """By name, the newest manifest of each session that has one of these lookup keys."""
    found = {}
    for path in sessions_in(root):
        session = Session.at(path)
        if path.name not in excluded and session.storage.names():
            try:
                about = session.newest_manifest() or session.record()
            except SessionError:
                continue
            known = about.get("identities")
            if isinstance(known, list) and any(each in known for each in keys):
                found[path.name] = about
    return found


def _distance_of_old(
    session: AnyPath, about: Mapping[str, Any], key: str, own: Identity
) -> int | None:
    """A session that has recorded no identity ranks after all that have."""
    record: Mapping[str, Any] = {}
    with suppress(SessionError):
        record = Session.at(session).record()
    if migrations.is_another_finished_run(record, own):
        return None
    if key in about["identities"]:
        return len(own)
    # It knew objects by their type alone. Once it has been resumed, its record tells them apart.
    known = record.get("identities") or about["identities"]
    return len(own) + 1 if key in known or without_objects(key) in known else None
