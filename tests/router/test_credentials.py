import hashlib
from pathlib import Path

import pytest
from certificates import Authority

from baton.config import Config, load_config
from baton.settings import ConfigError
from router.credentials import Credentials
from router.keys import Holder, Keys, digest
from router.meter import Meter

KEY = "a_key_to_open_sesame"
SAMPLE = f"""\
admin_keys: admin-0123456789abcdef
tenants:
  café:
    keys: [{KEY}, "SHA256:{hashlib.sha256(b"hashed").hexdigest().upper()}"]
    requests_per_minute: 60
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_a_keys_file_however_it_was_saved(encoding):
    holders = Keys.parse(Path("keys.yaml"), SAMPLE.replace("\n", " \r\n").encode(encoding)).holders()
    assert holders[digest(KEY)] == holders[digest("hashed")] == Holder("tenant", "café")
    assert holders[digest("admin-0123456789abcdef")] == Holder("admin")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "has no key"),
        ("admin_keys: [sesame]", "admin_keys: key 1 should have 16 to 512"),
        ("admin_keys: [12345678901234567890]", "put it in quotes"),
        ("admin_keys: ['sha256:sesame']", "64 hexadecimal digits"),
        ("admin_keys: KEY\ntenants: {a: {keys: KEY}}", "under both admin_keys and 'a'"),
        ("tenants: {a: {keys: KEY, request_per_minute: 1}}", "did you mean 'requests_per_minute'"),
        ("tenants: {a: {keys: KEY, tokens_per_minute: 0}}", "tenants.a.tokens_per_minute: should be greater"),
        ("tenants: {'': {keys: KEY}}", "1 to 128 bytes"),
        ("tenants: {a: KEY}", "tenants.a: should be `key: value` pairs"),
        ("tenants: {KEY: a}", "pairs"),
        ("KEY", "pairs"),
        ("KEY: a", "unknown key"),
        ("KEY: a\nKEY: b", "line 2"),
        ("admin_keys: *KEY", "undefined alias"),
        ("admin_keys: !KEY", "constructor"),
        ("admin_keys: !!int KEY", "invalid literal"),
    ],
)
def test_an_error_names_the_cause_and_never_a_key(text, expected):
    with pytest.raises(ConfigError) as caught:
        Keys.parse(Path("keys.yaml"), text.replace("KEY", KEY).encode())
    assert expected in str(caught.value) and "sesame" not in str(caught.value)


def test_files_are_found_beside_the_configuration(tmp_path):
    (tmp_path / "cluster.yaml").write_text("{access: {keys_file: keys.yaml}, router: {host: 0.0.0.0}}")
    with pytest.raises(ConfigError, match=f"{tmp_path}/keys.yaml: No such file"):
        Credentials(load_config(tmp_path / "cluster.yaml"), Meter())


async def test_a_change_holds_once_it_rests_and_a_bad_one_never(tmp_path, caplog):
    (path := tmp_path / "keys.yaml").write_text(SAMPLE)
    credentials = Credentials(Config(access={"keys_file": path}), meter := Meter())
    watched = credentials.files["keys"]
    for spoil in (lambda: path.write_text(f"tenants: [{KEY}"), lambda: path.write_text(""), path.unlink):
        spoil()
        for _ in range(3):
            await watched.poll()
        assert digest(KEY) in credentials.holders and not watched.is_sound
    assert caplog.text.count("Keeping the last good file") == 3 and KEY not in caplog.text
    path.write_text(SAMPLE.replace(KEY, KEY + "2").replace("60", "9"))
    await watched.poll()
    assert digest(KEY) in credentials.holders
    await watched.poll()
    assert digest(KEY) not in credentials.holders and watched.is_sound
    assert meter.account("café").quota.requests_per_minute == 9


def test_certificates_that_no_client_could_use_are_refused(tmp_path):
    authority = Authority(tmp_path, "authority")
    (cert, key), (old_cert, old_key) = authority.issue("new"), authority.issue("old", days=-1)
    for files, expected in [
        ((cert, old_key), "not the key of"),
        ((old_cert, old_key), "expired on"),
        ((key, key), "should have a certificate"),
        ((cert, cert), "should have a private key"),
        ((cert, key, key), "should have a certificate"),
    ]:
        tls = dict(zip(("cert_file", "key_file", "client_ca_file"), files, strict=False))
        with pytest.raises(ConfigError, match=expected):
            Credentials(Config(tls=tls), Meter())
    for path in (cert, key):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert Credentials(Config(tls={"cert_file": cert, "key_file": key}), Meter()).tls
