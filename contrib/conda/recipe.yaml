# rattler-build build --recipe contrib/conda --channel conda-forge
package:
  name: skua
  version: 0.1.0

source:
  path: ../..

build:
  number: 0
  skip: not linux
  script:
    - autoreconf --install --force
    - mkdir build-conda && cd build-conda
    - >-
      ../configure --prefix="$PREFIX" --disable-tests
      --with-ucx="$PREFIX" --with-verbs="$PREFIX" --with-cuda="$PREFIX" --with-rocm="$PREFIX"
    - make -j"$CPU_COUNT"
    - make install

requirements:
  build:
    - ${{ compiler('c') }}
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
    - autoconf
    - automake
    - libtool
    - make
    - pkg-config
  host:
    - ucx
    - rdma-core
    - fmt
    - zlib
    - cli11
    - nlohmann_json
    - cuda-cudart-dev_${{ target_platform }}
    - rocr-runtime
  run:
    # One build serves each of these, whichever headers it had.
    - ucx >=1.18,<1.23.0a0
  ignore_run_exports:
    from_package:
      - ucx
      # Only their headers are used: the drivers are opened at run time.
      - cuda-cudart-dev_${{ target_platform }}
      - rocr-runtime

tests:
  - script:
      - skua_info
      - UCX_TLS=skua_shm skua_run skua_perftest --local -t all -s 1M -n 2 -w 0 --verify
  - requirements:
      run:
        - ucx 1.18.*
    script:
      - skua_info --for skua_perftest | grep 'UCX 1.18'
      - UCX_TLS=skua_shm skua_run skua_perftest --local -t all -s 1M -n 2 -w 0 --verify

about:
  summary: CUDA and ROCm transports for UCX
  license: BSD-3-Clause
  license_file: LICENSE
