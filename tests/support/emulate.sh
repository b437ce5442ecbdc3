#!/usr/bin/env bash
# Run another system's Python on x86-64 Debian or Ubuntu, from the project's folder:
#     tests/support/emulate.sh windows|arm64 ARGUMENTS...
# The first run installs Wine or QEMU if it is missing. It then fetches that system's Python from conda-forge,
# with micromamba, and its wheels from PyPI, into .venv-windows or .venv-arm64 (or $EMULATED).
set -euo pipefail
system=$1
shift
home=$(realpath -m "${EMULATED:-.venv-$system}")
python=${PYTHON:-python3}
version=$(cat .python-version)

need() { # a command, then the Debian packages that bring it
    command -v "$1" >/dev/null && return
    local sudo=sudo
    [ "$(id -u)" != 0 ] || sudo=
    $sudo apt-get update --quiet
    $sudo apt-get install --yes --quiet --no-install-recommends "${@:2}"
}

create() { # conda's name of the platform, then more packages
    [ ! -e "$home/created" ] || return 0
    command -v micromamba >/dev/null || { echo "install micromamba, which fetches that Python" >&2; exit 1; }
    micromamba create --yes --quiet --prefix "$home/python" --platform "$1" -c conda-forge "python=$version" "${@:2}"
    touch "$home/created"
}

install() { # the folder for the wheels, then pip's options and more packages
    local wanted
    wanted=$("$python" -c "import tomllib
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], *'ml_dtypes pytest pytest-timeout scipy'.split())")
    [ "$(cat "$home/installed" 2>/dev/null)" != "$wanted $*" ] || return 0
    # shellcheck disable=SC2086
    "$python" -m pip install --quiet --upgrade --only-binary=:all: --python-version "$version" --target "$@" $wanted
    echo "$wanted $*" >"$home/installed"
}

case $system in
windows)
    need wine wine wine64
    create win-64
    # pip goes by this machine's markers, and so would leave out colorama.
    install "$home/python/Lib/site-packages" --platform win_amd64 ale-py colorama gymnasium jinja2 pillow
    # Typer's pydantic takes random bytes from a DLL that Wine 8 lacks. This one passes that call on to an older one.
    need x86_64-w64-mingw32-ld binutils-mingw-w64-x86-64
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
    x86_64-w64-mingw32-ld --shared --entry 0 --output "$home/python/bcryptprimitives.dll" "$home/random.def"
    # It also lacks the call with which `shutil` would copy a file.
    echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' >"$home/python/Lib/site-packages/wine.pth"
    # Wine 8's own C runtime lacks functions that NumPy calls, so the one that came with Python is used.
    # Its manager of drives is left out, since every stat would wait for that, and so is its WMI, which crashes Python.
    # Without its debugger, a crash no longer ends with the status 0.
    export WINEPREFIX=$home/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml=;mountmgr.sys=;wbemprox=;winedbg.exe="
    [ -d "$WINEPREFIX" ] || wine winecfg -v win10
    export PYTHONPATH=Z:$PWD NUMBA_CACHE_DIR=Z:$home/kernels
    wine "$home/python/python.exe" "$@" </dev/null 2>&1 | cat # under Wine, Python can only write to a pipe
    ;;
arm64)
    need qemu-aarch64-static qemu-user-static
    create linux-aarch64 sysroot_linux-aarch64=2.28 libstdcxx
    install "$home/site" --platform={manylinux_2_28,manylinux_2_27,manylinux2014}_aarch64
    root=$home/python/aarch64-conda-linux-gnu/sysroot
    export PYTHONPATH=$PWD:$home/site NUMBA_CACHE_DIR=$home/kernels
    exec qemu-aarch64-static -cpu neoverse-n1 -L "$root" -E "LD_LIBRARY_PATH=$home/python/lib:$root/lib64" \
        "$home/python/bin/python$version" "$@"
    ;;
*)
    echo "expected windows or arm64, got $system" >&2
    exit 2
    ;;
esac
