#!/bin/bash
# Usage: fetch-debian.sh FOLDER
# Unpacks the node's Debian packages into FOLDER/packages, and a small Debian with Python into
# FOLDER/base. It installs nothing on the machine, and does nothing when both are there.
set -euo pipefail
mkdir -p "$1"
cd "$1"

if [[ ! -d packages ]]; then
  echo "Fetching containerd and the network plugins"
  rm -rf apt unpacking
  mkdir -p apt/{lists,archives}/partial unpacking/usr
  apt=(apt-get -qq -o "Dir::State::lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt"
    -o Debug::NoLocking=1 -o APT::Sandbox::User=root)
  "${apt[@]}" update || echo "Some package lists did not update; going on with the others"
  "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends \
    catatonit conntrack containerd containernetworking-plugins debootstrap iproute2 iptables netavark
  for top in bin sbin lib; do
    mkdir "unpacking/usr/$top"
    ln -s "usr/$top" "unpacking/$top"
  done
  for package in apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C unpacking --exclude ./sbin/ip
  done
  # The package's install script would have made these links.
  for command in ip{,6}tables{,-save,-restore}; do
    ln -sf xtables-nft-multi "unpacking/usr/sbin/$command"
  done
  rm -rf apt
  mv unpacking packages
fi

if [[ ! -d base ]]; then
  echo "Making a base image with debootstrap (about two minutes, once)"
  rm -rf --one-file-system bootstrapping
  DEBOOTSTRAP_DIR=$PWD/packages/usr/share/debootstrap unshare --mount --pid --fork --kill-child --mount-proc \
    packages/usr/sbin/debootstrap --variant=minbase \
    --include=ca-certificates,python-is-python3,python3-pip,python3-venv \
    bookworm bootstrapping >debootstrap.log 2>&1 || { tail debootstrap.log >&2; exit 1; }
  # Like the official Python image, it has no manuals and lets pip install.
  rm -rf bootstrapping/{var/cache/apt,var/lib/apt/lists,usr/share/{doc,locale,man},usr/lib/python3*/EXTERNALLY-MANAGED}
  mv bootstrapping base
fi
