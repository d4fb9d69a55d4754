"""Every way of installing gives a server that works away from the checkout."""

import gzip
import os
import re
import subprocess
from pathlib import Path

import pytest
from pymemcache.client.base import Client

import programs

ROOT = Path(__file__).resolve().parents[2]
# Kept between runs, and apart from the directory that holds the binary under test.
BUILDS = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "installs"
BUILD_SECONDS = 900


def cargo(*arguments):
    programs.run("cargo", *arguments, "--locked", "--target-dir", BUILDS, timeout=BUILD_SECONDS)


def assert_serves(*command):
    with programs.serving(lambda port: [*command, "-p", port]) as server:
        client = Client((server.host, server.port))
        assert client.set("k", "v", noreply=False)
        assert client.get("k") == b"v"


def unpacked_archive(directory):
    manifest = ROOT / "Cargo.toml"
    cargo("package", "--manifest-path", manifest, "-p", "ostia", "--allow-dirty", "--no-verify")
    archive = max((BUILDS / "package").glob("ostia-*.crate"), key=os.path.getmtime)
    programs.run("tar", "-xmf", archive, "-C", directory)
    return ["--path", directory / archive.stem]


SOURCES = {
    "path": lambda _: ["--path", ROOT],
    "git": lambda _: ["--git", ROOT.as_uri(), "ostia"],
    "archive": unpacked_archive,
}


@pytest.mark.timeout(BUILD_SECONDS)
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_cargo_installs_a_working_server(source, tmp_path):
    cargo("install", *source(tmp_path), "--debug", "--root", tmp_path / "prefix")
    assert_serves(tmp_path / "prefix/bin/ostia")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """The Debian package, unpacked and not installed, so that the machine stays as it was."""
    directory = tmp_path_factory.mktemp("package")
    archive = programs.run(ROOT / "packaging/build-deb", directory).strip()
    assert "libc6" in programs.run("dpkg-deb", "--field", archive, "Depends")
    programs.run("dpkg-deb", "--extract", archive, directory / "root")
    programs.run("dpkg-deb", "--control", archive, directory / "control")
    return directory / "root"


def test_the_package_restarts_warm_with_its_own_settings_and_a_purge_removes_that(package):
    lines = (package / "etc/default/ostia").read_text().splitlines()
    settings = [line.replace("=/", f"={package}/") for line in lines if line.startswith("OSTIA_")]
    command = ["env", *settings, package / "usr/bin/ostia"]
    state = package / "var/lib/ostia"
    state.mkdir(parents=True)
    for is_new in [True, False]:
        with programs.serving(lambda port: [*command, "-p", port]) as server:
            assert Client((server.host, server.port)).add("k", "v", noreply=False) == is_new
            server.process.terminate()
            server.process.wait()
    for action, is_kept in [("upgrade", True), ("remove", True), ("purge", False)]:
        programs.run("env", f"DPKG_ROOT={package}", package.parent / "control/postrm", action)
        assert (state / "cache").exists() == state.exists() == is_kept, action


def test_the_image_names_a_user_that_kubernetes_can_tell_from_root():
    [user] = re.findall(r"^USER ([^:\n]+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert int(user) > 0


def test_systemd_accepts_the_unit(package, tmp_path):
    text = (package / "lib/systemd/system/ostia.service").read_text()
    unit = tmp_path / "ostia.service"
    unit.write_text(text.replace("/usr/bin/ostia", str(package / "usr/bin/ostia")))
    command = ["systemd-analyze", "verify", "--man=no", unit]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "ostia.service" not in done.stderr, done.stderr


def test_the_package_has_a_man_page_and_completions(package):
    page = gzip.decompress((package / "usr/share/man/man1/ostia.1.gz").read_bytes())
    text = programs.run("groff", "-man", "-Tascii", "-P-cbou", stdin=page)
    for expected in ["--memory-limit", "OSTIA_MEMORY_LIMIT", "OSTIA TOP", "--tls-ca"]:
        assert expected in text
    script = package / "usr/share/bash-completion/completions/ostia"
    complete = 'COMP_WORDS=(ostia --mem); COMP_CWORD=1; _ostia ostia --mem ostia; echo "$COMPREPLY"'
    assert programs.run("bash", "-c", f"source {script}; {complete}").startswith("--memory-")
