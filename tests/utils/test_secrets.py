"""Passwords, tokens and keys reach no file, log or message. Settings that sound like them stay."""

import json
import shutil
import traceback
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from omegaconf import OmegaConf
from torch import nn

from trainlib import ArrayDataset, Session, SessionError, Study, Supervised, Trainer
from trainlib.cli import main

from kit.reported_runs import classifier, make, train

WORD = "hunter2Zq9"
SECRETS = [
    {name: WORD}
    for name in (
        *("password", "DB_PASSWORD", "db_pass", "token", "hf_token", "slackToken", "api_key"),
        *("apiKey", "key", "service_key", "aws_secret_access_key", "client_secret", "auth"),
    )
] + [
    {"wandb": {"key": WORD}},
    {"credentials": {"first": WORD}},
    {"api_keys": [WORD]},
    {"data": f"postgresql://me:{WORD}@127.0.0.1:5432/db"},
    {"data": [f"ftp://me:a/@{WORD}@127.0.0.1/x"]},
    {"data": f"https://127.0.0.1/x.csv?v=1&access_token={WORD}"},
    {"dsn": f"host=127.0.0.1 password={WORD}"},
    {"argv": ["train.py", "--password", WORD]},
    {"command": f"train.py --epochs 3 --api-key {WORD}"},
    {"sentry": f"https://{WORD}a1b2@127.0.0.1/1"},
    {"hub": f"hf_{WORD * 3}"},
]
HARMLESS = {
    "tokenizer": "bert-base",
    "max_tokens": 512,
    "pad_token": "[PAD]",
    "eos_token": "END",
    "sort_key": "length",
    "obs_key": "cell_type",
    "key": "val/top5",
    "num_keys": 4,
    "think_token": "<think>",
    "use_auth_token": True,
    "password": None,
    "tokens": ["a", "bcde"],
    "password_file": "/run/pw",
    "secret_dim": 32,
    "low_pass": "butter",
    "key_dim": 64,
    "url": "http://127.0.0.1:8080/a@b?v=1",
    "repo": "ssh://git@127.0.0.1/x",
    "argv": ["--tokenizer", "bert-base", "--use-auth", "--lr", "0.1"],
    "task": "mask-lm",
}


def everything(capsys):
    for arguments in (["show"], ["show", "--json"], ["compare"], ["ls", "--json"]):
        assert main(arguments) == 0
    files = b"".join(each.read_bytes() for each in Path().rglob("*") if each.is_file())
    return files.decode("latin-1") + "".join(capsys.readouterr())


def test_no_secret_is_stored_or_shown(capsys):
    config = {f"part{index}": each for index, each in enumerate(SECRETS)} | HARMLESS
    trainer = train(Trainer(classifier(), "cpu", config=config), max_epochs=1)
    assert "hunter2" not in everything(capsys)
    stored = Session.open(trainer.session.chkpt_dir).config
    assert stored.items() >= HARMLESS.items()
    assert {"data": "postgresql://me:***@127.0.0.1:5432/db"} in stored.values()


def test_a_secret_from_the_environment_under_any_name(capsys, monkeypatch):
    monkeypatch.setenv("STORE_API_KEY", WORD)
    monkeypatch.setenv("DATA_ROOT", "/data/digits")
    config = {"store": "${oc.env:STORE_API_KEY}", "copy": "x/${store}", "at": "${oc.env:DATA_ROOT}"}
    trainer = train(make(config=OmegaConf.create(config)), max_epochs=1)
    assert WORD not in everything(capsys)
    assert trainer.session.config == {"store": "***", "copy": "x/***", "at": "/data/digits"}


@pytest.mark.parametrize("name", [None, "run"])
def test_a_rotated_token_is_the_same_run(name, caplog):
    options = {"resume_latest": True, "session_name": name}
    first = train(make(config={"hf_token": "first-one"}), max_epochs=1, **options)
    second = train(make(config={"hf_token": "second-one"}), max_epochs=2, **options)
    assert second.session.name == first.session.name and not caplog.messages


def test_a_session_that_holds_a_secret_in_clear_does_not_show_it(capsys):
    train(make(config={"token": "x"}), max_epochs=1, session_name="old")
    record = Path("chkpt/old/session.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "config": {"token": WORD}}))
    shutil.copytree("chkpt/old", "chkpt/other")
    for arguments in (["show", "old"], ["show", "old", "--json"], ["compare", "--json"]):
        assert main(arguments) == 0
    assert WORD not in capsys.readouterr().out


class Guarded(MemoryFileSystem):
    """A store that takes a user and a password in its URLs."""

    protocol = "guarded"
    store, pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2])


def test_a_password_in_the_url_of_a_session(capsys, caplog):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    root = f"guarded://me:{WORD}@host"
    Guarded().mkdir(root)
    trainer = Trainer(classifier(), "cpu", f"{root}/chkpt", f"{root}/tblog")
    train(trainer, max_epochs=1, session_name="run")
    trainer.load_model(trainer.checkpoint_path(1))
    for arguments in (["show"], ["show", "--json"], ["show", "nothing"], ["verify", "--json"]):
        main([*arguments, "--dir", f"{root}/chkpt"])
    with pytest.raises(SessionError, match=r"me:\*\*\*@host") as exists:
        train(Trainer(classifier(), "cpu", f"{root}/chkpt", None), session_name="run")
    with pytest.raises(ValueError, match="cannot use") as unknown:
        Trainer(classifier(), "cpu", f"nothing://me:{WORD}@host")
    errors = [line for each in (exists, unknown) for line in traceback.format_exception(each.value)]
    stored = b"".join(each.getvalue() for each in Guarded.store.values()).decode("latin-1")
    assert WORD not in "".join([*capsys.readouterr(), caplog.text, stored, *errors])


def test_a_grid_hides_its_secrets_but_for_values_that_it_compares():
    def build(api_key, token):
        return Supervised(nn.Linear(1, 1), nn.MSELoss())

    data = ArrayDataset(torch.zeros(20, 1), torch.zeros(20, 1))
    study = Study(build, grid={"api_key": [WORD], "token": ["char"]}, name="a", verbose=False)
    study.train(data, max_epochs=1)
    stored = [each for each in Path().rglob("*") if each.is_file()]
    assert stored and not any(WORD in f"{each}{each.read_bytes()}" for each in stored)
    study = Study(build, grid={"api_key": [None], "token": ["char", "word"]}, verbose=False)
    study.train(data, max_epochs=1)
    assert [row["token"] for row in study.results] == ["char", "word"]


def test_the_repr_of_a_session_hides_a_password():
    assert WORD not in repr(Session("run", f"ftp://me:{WORD}@127.0.0.1/run", None))
