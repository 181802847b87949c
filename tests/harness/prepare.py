"""Fill the cache for the guests named in argv, or for all, building perf during the downloads."""

import sys
from concurrent.futures import ThreadPoolExecutor

from . import HarnessError, debian, images, kubectl, perf, prometheus, qemu
from .guests import GUESTS


def fetch_guest_files(guest):
    qemu.download_tree(guest.arch)
    images.fetch_busybox(guest.arch)
    images.ensure_root(guest)
    try:
        images.fetch_kernel_tree(guest)
    except debian.PackageNotFoundError as error:
        if not guest.optional:
            raise
        print(f"The optional guest {guest.name} will be skipped: {error}")


def main():
    images.precompile_sources()
    with ThreadPoolExecutor(3) as pool:
        fetchers = perf.ensure_binary, prometheus.download_binaries, kubectl.ensure_binary
        tasks = [pool.submit(fetcher) for fetcher in fetchers]
        tasks += [pool.submit(fetch_guest_files, GUESTS[name]) for name in sys.argv[1:] or GUESTS]
        try:
            for task in tasks:
                task.result()
        except HarnessError as error:
            pool.shutdown(cancel_futures=True)
            sys.exit(f"{error}\nIf a download failed, DEBIAN_MIRROR can name another mirror.")


if __name__ == "__main__":
    main()
