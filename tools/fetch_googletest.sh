#!/usr/bin/env bash
# Unpacks the distribution's GoogleTest sources into the given folder, without root. Where that cannot be done,
# CMake looks for an installed GoogleTest and then clones it.
set -eu
mkdir -p "$1"
cd "$1"
if [ -d /usr/src/googletest ] || ! command -v apt-get >/dev/null; then exit 0; fi

mkdir -p apt/lists/partial
apt=(apt-get -qq -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt" -o "APT::Sandbox::User=$(id -un)")
if "${apt[@]}" update && "${apt[@]}" download googletest; then dpkg-deb --extract googletest_*.deb .; fi
rm -rf apt ./*.deb
