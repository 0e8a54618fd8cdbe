#!/bin/sh
# Usage: gpu.sh [tests|timings]. Without an argument it runs both. With 16 CPU cores, each takes under five minutes.
# It needs marl, pytest, pytest-xdist, torchrl, jaxmarl and optax.
cd "$(dirname "$0")/.." || exit
status=0
benchmarks="python -m benchmarks --device cuda --peer-python python"
export XLA_PYTHON_CLIENT_PREALLOCATE=false

run_with_timeout() {
    timeout -s INT -k 5 "$@" || { echo "FAILED or timed out: $*"; status=1; }
}

fill_cache() {
    TORCHINDUCTOR_COMPILE_THREADS=1 OMP_NUM_THREADS=1 timeout 280 $benchmarks --compile-only "$@" > /dev/null 2>&1 &
}

run_tests() {
    # While the tests run, other cores compile the graphs that will be timed.
    fill_cache step --num-envs 4096 --only navigation simple_tag
    fill_cache torchrl --only simple_tag
    fill_cache jaxmarl --only 16x1 4096x1
    fill_cache jaxmarl --only 16x256
    fill_cache seeds
    run_with_timeout 280 env TORCHINDUCTOR_COMPILE_THREADS=1 OMP_NUM_THREADS=1 \
        python -m pytest tests/integration/test_gpu.py -n 11 --dist load --maxschedchunk 1 -q --tb=short
    wait
}

run_timings() {
    run_with_timeout 30 $benchmarks environment step --num-envs 4096 --only navigation simple_tag
    run_with_timeout 140 $benchmarks jaxmarl
    run_with_timeout 60 $benchmarks torchrl --only simple_tag
    run_with_timeout 50 $benchmarks seeds
}

for part in ${1:-tests timings}; do
    start=$(date +%s)
    "run_$part" || exit
    echo "The $part took $(($(date +%s) - start)) s."
done
exit $status
