#!/usr/bin/env bash
# Follows the README as a new user would: unprivileged, in a path with a space, with a bare environment, and without
# the programs that only CI installs. Run by `make test-laptop`, after `make tools`.
#
#   (nothing)      a slice of the tests, on the newest Python
#   ALL=1          every step, on the oldest and the newest Python
#   PYTHONS=3.11   these Pythons of .tools/ instead
#   STEPS=demo     these steps instead, out of: slice demo package test
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ -n "${ALL:-}" ]]; then
    : "${PYTHONS:=3.11 3.14}" "${STEPS:=demo package test}"
else
    : "${PYTHONS:=3.14}" "${STEPS:=slice}"
fi
# Tests that have failed on a laptop, or that lean on paths, programs or the version of Python.
SLICE="tests/hosts/test_laptops.py tests/unit/test_user_files.py \
tests/hosts/test_fast_ssh_all.py::test_however_it_ends_so_do_the_commands \
tests/hosts/test_other_programs.py::test_plain_ssh_and_rsync_reach_hosts_behind_a_jump_and_a_proxy_and_refuse_another_key \
tests/runs/test_changes.py::test_a_strategy_that_cannot_work_is_refused \
tests/runs/test_deploy.py::test_a_requirements_file_and_a_uv_lock_are_environments"
HIDDEN='^(nc|nc\..*|ncat|netcat|fish|zsh|t?csh|sshd|rsync|shellcheck|chrom.*|pulumi.*|tofu|python.*|pip[0-9.]*|uv)$'

top=$(mktemp -d /tmp/podlaunch-laptop.XXXXXX)
chmod 755 "$top"
# The pool and the local hosts exit when their state is gone.
trap 'rm -rf "$top"' EXIT

unprivileged=()
((EUID != 0)) || unprivileged=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups --no-new-privs)

# A CI machine may be in a cloud, whose metadata server is not to be asked. The rest is only what a machine may need in
# order to reach its package index and the Hub.
passed=(HF_HUB_DISABLE_TELEMETRY=1 AWS_EC2_METADATA_DISABLED=true NO_GCE_CHECK=true)
for name in $(compgen -e); do
    case "$name" in
        PIP_* | HF_HUB_* | SSL_CERT_FILE | REQUESTS_CA_BUNDLE | *_proxy | *_PROXY) passed+=("$name=${!name}") ;;
    esac
done

mkdir "$top/bin"
programs=()
for program in /usr/bin/*; do
    [[ "${program##*/}" =~ $HIDDEN ]] || programs+=("$program")
done
ln -s "${programs[@]}" "$top/bin"

# Copies a Python out of .tools/, which that user may be unable to reach.
bring_python() {
    [[ -x ".tools/python$1/bin/python3" ]] || { echo "There is no .tools/python$1. Run \`make tools\`." >&2; exit 2; }
    [[ -d "$top/python$1" ]] || cp -a ".tools/python$1/." "$top/python$1"
}

# as_user FOLDER COMMAND...
as_user() {
    echo "== Python $python: ${*:2}"
    (cd "$1" && "${unprivileged[@]}" env -i HOME="$home" PATH="$path" TESTS_USE_PATH_ALONE=1 "${passed[@]}" "${@:2}")
}

# uv would download Python 3.11 for the small build of torch. This one takes its place, so that no more is needed
# than a package index and the Hub.
offer_python_for_torch() {
    bring_python 3.11
    mkdir -p "$top/fetched"
    ln -sf "$top/python3.11/bin/python3.11" "$top/fetched"
    path="$path:$top/fetched"
}

step_slice() { as_user "$clone" make test TESTS="$SLICE"; }

step_test() { as_user "$clone" make test; }

step_demo() {
    offer_python_for_torch
    as_user "$clone" make demo
    as_user "$clone" .venv/bin/launch down --yes
}

step_package() {
    offer_python_for_torch
    as_user "$home" python3 -m venv "my venv"
    path="$home/my venv/bin:$path"
    as_user "$clone" pip install --quiet .
    as_user "$home" mkdir "my project"
    as_user "$home/my project" launch init
    as_user "$home/my project" launch run
    as_user "$home/my project" launch down --yes
}

for python in $PYTHONS; do
    bring_python "$python"
    home="$top/home $python"
    clone="$home/my clone"
    mkdir -p "$clone"
    git ls-files -z --cached --others --exclude-standard |
        tar --null --files-from - --ignore-failed-read --create | tar --extract --directory "$clone"
    ((EUID != 0)) || chown -R nobody: "$home"
    for step in $STEPS; do
        path="$top/python$python/bin:$top/bin"
        "step_$step"
    done
    echo "== Python $python: passed $STEPS"
    rm -rf "$home"
done
