"""Builds the images without a registry. buildah's layers stay in the cache."""

import os
import re
import ssl

from tests.harness import CHECKOUT, debian, images
from tests.harness.cache import CACHE, ensure_cached, run_command

BUSYBOX = "localhost/busybox:test"

_CERTIFICATES = "/run/host-certificates.crt"
# Debian's slim images leave these out too.
_NOT_IN_SLIM = ("doc", "info", "lintian", "locale", "man")


def build_bpfstat(name, archive):
    """Build the Containerfile, on local substitutes for the Debian images that it names."""
    containerfile = CHECKOUT / "Containerfile"
    for base, suite in set(
        re.findall(r"^FROM (\S*debian:([a-z]+)\S*)", containerfile.read_text(), re.M)
    ):
        _import_base_image(
            base,
            ensure_cached(
                f"slim-{suite}.tar",
                lambda work_directory, s=suite: _build_slim_root(work_directory, s),
            ),
        )
    ca_file = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    _build_image(name, containerfile, CHECKOUT, f"--volume={ca_file}:{_CERTIFICATES}:ro")
    _run_buildah("push", name, f"docker-archive:{archive}:{name}")


def build_busybox(archive):
    """Build the image of the pods' sandboxes, and of the pods that the tests add."""
    containerfile = archive.with_suffix(".containerfile")
    containerfile.write_text("""
        FROM scratch
        COPY busybox /bin/
        RUN ["/bin/busybox", "--install", "-s", "/bin"]
        CMD ["/bin/sleep", "inf"]
    """)
    _build_image(BUSYBOX, containerfile, images.fetch_busybox("amd64").parent)
    _run_buildah("push", BUSYBOX, f"docker-archive:{archive}:{BUSYBOX}")


def _build_slim_root(work_directory, suite):
    root = work_directory / "root.tar"
    run_command(
        *("mmdebstrap", "--variant=minbase", f"--keyring={debian.KEYRING}"),
        *(f"--dpkgopt=path-exclude=/usr/share/{directory}/*" for directory in _NOT_IN_SLIM),
        "--dpkgopt=path-include=/usr/share/doc/*/copyright",
        '--aptopt=Acquire::Check-Valid-Until "false"',
        *(suite, root, debian.get_mirror()),
    )
    return root


def _import_base_image(name, root):
    if name not in _run_buildah("images", "--format={{.Name}}:{{.Tag}}").split():
        container = _run_buildah("from", "scratch").strip()
        _run_buildah("add", container, root, "/")
        variables = (
            "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            f"DEBIAN_MIRROR={debian.get_mirror()}",
            # A proxy in front of the registries may have a certificate that only the host trusts.
            *(f"{variable}={_CERTIFICATES}" for variable in ("PIP_CERT", "SSL_CERT_FILE")),
        )
        _run_buildah("config", *(f"--env={variable}" for variable in variables), container)
        _run_buildah("commit", "--rm", container, name)


def _build_image(name, containerfile, context, *options):
    options += "--isolation=chroot", "--pull-never", "--layers"
    _run_buildah("build", *options, f"--tag={name}", f"--file={containerfile}", context)


def _run_buildah(*arguments):
    storage = f"--root={CACHE}/buildah/layers", f"--runroot={CACHE}/buildah/run"
    # The mount namespace removes buildah's mounts when it exits, even if it is interrupted.
    return run_command("unshare", "--mount", "buildah", *storage, *arguments)
