# The Python package: linters, then its tests against a built wheel.
pip_env python-lint ruff==0.17.9 mypy==2.5.0
"$TOOLS/python-lint/bin/ruff" check .
"$TOOLS/python-lint/bin/ruff" format --check .
mapfile -t sources < <(git ls-files '*.py' '*.pyi' | grep -v /tests/)
"$TOOLS/python-lint/bin/mypy" --cache-dir target/mypy "${sources[@]}"

conda_env python python=3.12 "pytorch=2.13.0=cpu_mkl*" numpy=2.5.4 scipy=1.18.1 pytest=9.1.1 maturin=1.12.6 pip=26.2.1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python=$TOOLS/python/bin/python
# conda-forge's JAX would force an older PyTorch.
"$python" -m pip install --quiet --root-user-action ignore jax==0.12.2 jaxlib==0.12.2 ml_dtypes==0.7.0
"$python" -m maturin build --quiet --profile dev --compatibility linux --out "$scratch"

# Outside the checkout, and with NumPy alone, the wheel runs all four ops and has the command.
python3 -m venv "$scratch/fresh"
"$scratch/fresh/bin/pip" install --quiet --disable-pip-version-check --no-compile numpy==2.4.6 "$scratch"/*.whl
examples=$PWD/crates/python/examples
(cd "$scratch" && fresh/bin/python "$examples/four_ops.py" && fresh/bin/polygemm devices)

"$python" -m pip install --quiet --root-user-action ignore --no-deps --target "$scratch/site" "$scratch"/*.whl
PYTHONPATH=$scratch/site "$python" -m pytest --quiet -p no:cacheprovider
