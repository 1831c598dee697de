"""Builds the image from the Dockerfile, then tests it and the chart on a real Kubernetes node.

The node is one of its own, unless --kubeconfig names a cluster. Other arguments go to pytest.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.cluster import earlier, images
from tests.cluster.node.layout import KUBECONFIG, ROOT, STATE
from tests.cluster.node.machine import NodeError, running_node, why_no_images, why_no_node
from tests.cluster.target import Target
from tests.lab.processes import environment
from tests.lab.tools import BIN, install, say


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/test-cluster", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--kubeconfig",
        type=Path,
        metavar="FILE",
        help="test on this file's current cluster: applies the CRDs, and works in namespaces of its own",
    )
    parser.add_argument(
        "--load",
        type=shlex.split,
        metavar="COMMAND",
        help="with --kubeconfig: puts an image archive, added as its last argument, on the cluster's nodes, "
        "such as 'kind load image-archive' or 'k3s ctr images import'",
    )
    parser.add_argument(
        "--shell",
        action="store_true",
        help="open a shell in place of the tests; kubectl, helm and `pytest tests/cluster` work in it",
    )
    options, for_pytest = parser.parse_known_args()
    if options.kubeconfig and not options.kubeconfig.is_file():
        parser.error(f"--kubeconfig: {options.kubeconfig} is not a file")
    if bool(options.kubeconfig) != bool(options.load):
        parser.error("--kubeconfig and --load go together: the cluster has to be given the images")
    if options.shell and for_pytest:
        parser.error(f"--shell runs no pytest, so it has no use for {shlex.join(for_pytest)}")
    return options, for_pytest


def run_against(target, command, extra=None):
    path = os.pathsep.join([str(Path(sys.executable).parent), str(BIN), os.environ["PATH"]])
    settings = {**target.as_environment(), "KUBECONFIG": target.kubeconfig, "PATH": path, **(extra or {})}
    return subprocess.run(command, cwd=ROOT, env=environment(settings)).returncode


def main():
    options, for_pytest = parse_arguments()
    if options.kubeconfig:
        if reason := why_no_images():
            sys.exit(f"This machine cannot build the test images: {reason}.")
    elif reason := why_no_node():
        print(f"SKIPPED: the cluster tests did not run. This machine cannot host a node: {reason}.")
        return 0

    install("kubernetes")
    images.prepare()
    built = images.corral(), images.ollama(), images.valkey()
    names = [image.name for image in built]
    # Setting testpaths, and not naming the folder, lets the arguments name single files.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-o",
        "testpaths=tests/cluster",
        "--verbose",
        "-rfEs",
        *for_pytest,
    ]
    if options.shell:
        command = ["bash"]

    if options.kubeconfig:
        for image in built:
            if subprocess.run([*options.load, image.archive]).returncode:
                sys.exit(f"--load: {shlex.join(options.load)} failed for {image.archive}")
        return run_against(Target(str(options.kubeconfig.resolve()), *names), command)

    older = images.earlier_corral() if earlier.is_in_history() else None
    with running_node(images.pause()) as node:
        say("Loading the images")
        with ThreadPoolExecutor() as threads:
            list(threads.map(node.load, [image.archive for image in (*built, older) if image]))
        target = Target(str(KUBECONFIG), *names, disposable=True, earlier_image=older and older.name)
        # The machine's proxies cannot be reached from the node.
        inside = {"HOME": str(STATE), "no_proxy": "*", "NO_PROXY": "*"}
        return run_against(target, node.inside(*command), inside)


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)  # so that they clean up as Ctrl-C does
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except (NodeError, subprocess.CalledProcessError) as error:
        sys.exit(f"FAILED: {error}")
