"""Builds and installs the operator suite: python setup_ops.py install"""

from paddle_kernels.builder.cli import main

if __name__ == "__main__":
    main()
