"""What every operator shares: loading, dispatch, autograd, graphs, AMP and type checks."""
