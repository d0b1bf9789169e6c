# Sourced by .ci/run: the pinned environment, and those of a user who installs with no pins.
#
# The Pythons are conda-forge's. They are built with profile feedback, and so start a launcher or a
# rank a fifth faster than a plain build does. uv links each package into every environment from one
# download, so NVIDIA's gigabytes are unpacked once.

from_conda_forge() { # a folder under .tools, and what it holds
    [ -d ".tools/$1/bin" ] ||
        micromamba create --yes --quiet --prefix "$PWD/.tools/$1" --channel conda-forge "$2"
}

python_at() { echo "$PWD/.tools/python$1/bin/python"; }
user_env() { echo "$PWD/.venv-user$1"; }
uv() { UV_HTTP_TIMEOUT=180 .tools/uv/bin/uv --quiet "$@"; }

new_environment() { # the version of Python, and a folder
    from_conda_forge "python$1" "python=$1"
    "$(python_at "$1")" -m venv --clear --without-pip "$2"
}

# make then runs its own pip commands on this environment, and they find little left to do.
install_pins() { # the version of Python, and a folder
    new_environment "$1" "$2"
    [ -x .tools/uv/bin/uv ] ||
        "$(python_at "$1")" -m pip install --quiet --root-user-action=ignore \
            --target .tools/uv 'uv==0.13.15'
    uv pip install --python "$2/bin/python" \
        -r requirements/runtime.txt -r requirements/dev.txt -r requirements/cuda12.txt
}

install_as_a_user() { # versions of Python
    local version wheel source
    source=$(mktemp -d) # a build writes beside its source, where the tests are at work
    git archive HEAD | tar -x -C "$source"
    uv build --clear --wheel --python "$(python_at 3.12)" --out-dir .tools/dist "$source"
    rm -rf "$source"
    wheel=$(echo .tools/dist/*.whl)
    for version in "$@"; do
        new_environment "$version" "$(user_env "$version")"
        uv pip install --python "$(user_env "$version")/bin/python" "$wheel[cuda12]" pip
    done
}

# Both run in an empty folder, where no file of the checkout can make up for one that the package lacks.
main_job() ( # the version of Python
    local env folder checks=$PWD/.ci/trained.py
    env=$(user_env "$1")
    folder=$(mktemp -d)
    cd "$folder"
    JAXRIG_CACHE_DIR=$folder/cache "$env/bin/jaxrig" run train.steps=25 checkpoint.dir=saved run_dir=out
    "$env/bin/python" "$checks" out
    rm -rf "$folder"
)

check_install() ( # an environment, and the jax that it must have
    local folder checks=$PWD/.ci/installed.py
    folder=$(mktemp -d)
    cd "$folder"
    "$1/bin/python" "$checks" "$2"
    JAXRIG_CACHE_DIR=$folder/cache "$1/bin/jaxrig" env xla=pipelined >settings
    grep -q pipelined settings
    rm -rf "$folder"
)

check_installs() { # the version of Python, and the jax that the package's bounds must give it
    local env
    env=$(user_env "$1")
    check_install "$env" "$2"
    "$env/bin/python" -m pip uninstall --quiet --yes jaxrig
    "$env/bin/python" -m pip install --quiet "jaxrig[cuda12] @ git+file://$PWD"
    check_install "$env" "$2"
}

# This replaces the environment's cuDNN by the last that builds a graph with no GPU. Run as root, that
# libcuda would make /dev/nvidiactl, and jaxrig would then take this machine for one with GPUs.
judge_attention() { # the version of Python, whose jax is 0.12.1
    local python driver=$PWD/.tools/cuda-compat
    python=$(user_env "$1")/bin/python
    [ -d "$driver" ] ||
        micromamba create --yes --quiet --prefix "$driver" --channel conda-forge cuda-compat=12.9.1
    uv pip install --python "$python" nvidia-cudnn-cu12==9.23.2.1
    JAX_PLATFORMS=cpu LD_LIBRARY_PATH=$driver/cuda-compat \
        XLA_FLAGS=--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS \
        setpriv --bounding-set=-mknod --inh-caps=-mknod "$python" .ci/cudnn_forms.py a100 h100 b200
}

test_every_jax() { # the version of Python
    local python files
    python=$(user_env "$1")/bin/python
    uv pip install --python "$python" -r requirements/dev.txt
    mapfile -t files < <(grep -rl --include='test_*.py' every_jax tests)
    "$python" -m pytest -m every_jax "${files[@]}"
}
