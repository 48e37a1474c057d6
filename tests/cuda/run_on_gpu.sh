#!/bin/sh
# Everything that needs a real GPU: the tests, compute-sanitizer, the example and the benchmarks.
# docs/cuda.md lists what it needs.
set -eu
cd "$(dirname "$0")/../.."
export NUMBA_ENABLE_CUDASIM=0

python -c "import fastbp; fastbp.Trainer(fastbp.MLP([1, 1]), device='cuda')"  # says why, if there is no GPU
python -m pytest -q tests/cuda
for tool in memcheck racecheck synccheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 python -m pytest -q tests/cuda/on_device.py -k "not full_sizes"
done
python examples/particles_cuda.py
cd asv_benchmarks
asv machine --yes
asv run --python=same --show-stderr --bench '^gpu\.'
cd ..
python -m asv_benchmarks.compare.gpu
