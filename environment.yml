# A development environment: `conda env create -f environment.yml`, in this directory.
name: gpudbscan
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14  # numba-cuda has no build for 3.15
  - numpy>=2.5
  - numba>=0.68
  - scipy>=1.18
  - scikit-learn>=1.10
  - joblib>=1.6
  - platformdirs>=4.16
  - psutil>=7.2
  - threadpoolctl>=3.8
  - tqdm>=4.70
  - matplotlib-base>=3.11
  - pandas
  - pytest
  - pip
  - pip:
      # The other extras, among them numba-cuda>=0.30, which is newer than some conda-forge mirrors hold.
      - -e .[dev]
