#!/bin/sh
# Installs Outrider into an image, from /src. The arguments are pip's, and choose a build of torch.
set -eu

apt-get update
# NCCL, RCCL and Mooncake reach RDMA devices through libibverbs and its providers. Mooncake also
# links to libnuma and libcurl.
apt-get install -y --no-install-recommends g++ libibverbs1 ibverbs-providers libnuma1 libcurl4
cp -r /src /tmp/source
cd /tmp/source
export PIP_NO_CACHE_DIR=1
pip install "$(grep '^torch==' ops/constraints.txt)" "$@"
# Each build of torch brings the Triton that suits it, and a CPU needs none.
python -c "import tomllib
project = tomllib.load(open('pyproject.toml', 'rb'))['project']
needs = project['dependencies'] + project['optional-dependencies']['mooncake']
print(*(need for need in needs if not need.startswith('triton')), sep='\n')" > needs.txt
pip install -c ops/constraints.txt -r needs.txt
pip install --no-deps .
tested_triton=$(sed -n 's/^triton==//p' ops/constraints.txt)
cd /
# The install succeeds without the native kernels, and an image must not.
python -c "import importlib.util as u; assert u.find_spec('outrider.worker._native')"
# Nor may it have another Triton than the tested one, or a Mooncake that does not load.
python -c "import importlib.util as u
if u.find_spec('triton'):
    import triton
    assert triton.__version__ == '$tested_triton', f'torch brought Triton {triton.__version__}'"
python -c "import mooncake.engine"
rm -rf /tmp/source /var/lib/apt/lists/*

# A new volume takes its owner from the folder that it covers.
useradd --uid 10001 --create-home outrider
install -d -o outrider -g outrider /srv/outrider/cache /srv/outrider/keys /srv/outrider/profiles
